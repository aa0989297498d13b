"""Estimates each layer's sensitivity ("harm") to each precision, in one pass over the batches.

When a layer's gradient arrives, the layer is rerun in each precision. The change in an output row,
times that row's gradient, is its first-order effect on the result. Rounding errors are independent,
so their squares add.

A budget on the gradients has two parts: the error of the layer's own weight gradients, and what its
errors do to all the others. One trial finds the factor between them.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from te_conformance.audit.applying import Applied
from te_conformance.audit.errors import AuditError
from te_conformance.audit.layers.base import Call
from te_conformance.audit.probes import on_gradient
from te_conformance.audit.switches import Switch, intercepting
from te_conformance.audit.trials import Progress, Trials
from te_conformance.spec import PrecisionName

Harm = dict[str, dict[PrecisionName, float]]
Choices = Mapping[str, Sequence[PrecisionName]]


def estimate(trials: Trials, applied: Applied, options: Choices, progress: Progress) -> Harm:
    """Each layer's cheapest option comes last. Layers that receive no gradient are omitted."""
    on_gradients = trials.budget.on == "gradients"
    sums: dict[str, Tensor] = {}  # For each precision: the harm passed on, and the layer's own.

    def compare(name: str, y: Tensor, call: Call) -> Tensor:
        if not torch.is_grad_enabled():
            return y
        errors = _of_both_passes if on_gradients else _of_output
        call = _detached(call)

        def weigh(dy: Tensor) -> None:
            sums[name] = sums.get(name, 0) + errors(applied.switches[name], options[name], call, dy)

        if not y.requires_grad:  # A frozen layer's error matters too.
            y = y.detach().requires_grad_().clone()
        on_gradient(y, weigh)
        return y

    applied.set(dict.fromkeys(options, "fp32"))
    with intercepting(applied.switches, compare), torch.enable_grad():
        for index in range(len(trials.batches)):
            progress(f"estimating each layer's error, batch {index + 1}/{len(trials.batches)}")
            _backward(trials, index)
    factor = _factor(trials, applied, options, sums) if on_gradients else 1.0
    harms = {name: factor * parts[:, 0] + parts[:, 1] for name, parts in sums.items()}
    return {
        name: dict(zip(options[name], harm.nan_to_num(math.inf, math.inf).tolist(), strict=True))
        for name, harm in harms.items()
    }


def _backward(trials: Trials, index: int) -> None:
    with trials.running(index) as (loss, outputs):
        # A random projection preserves the norm of the output error, on average.
        projections = [y.flatten() @ torch.randn_like(y).flatten() for y in outputs]
        result = torch.stack(projections).sum() if outputs else loss
        if not result.requires_grad:
            raise AuditError(f"no gradient leads from the {trials.budget.on} to any layer")
        result.backward()


@torch.no_grad()
def _of_output(switch: Switch, options: Sequence[PrecisionName], call: Call, dy: Tensor) -> Tensor:
    exact, *rounded = (_by_row(switch.rerun(p, call), dy) for p in ("fp32", *options))
    passed_on = torch.stack([(rows - exact).square().sum() for rows in rounded])
    return torch.stack([passed_on, torch.zeros_like(passed_on)], dim=1)


def _of_both_passes(
    switch: Switch, options: Sequence[PrecisionName], call: Call, dy: Tensor
) -> Tensor:
    x = call.x.requires_grad_()
    wanted = [x, *(p for p in switch.layer.module.parameters() if p.requires_grad)]

    def passes(precision: PrecisionName) -> list[Tensor]:
        for _ in range(2 if precision == "fp8_delayed" else 1):  # The first sets dy's scale.
            with torch.enable_grad():
                y = switch.rerun(precision, call)
                dx, *of_weights = torch.autograd.grad(y, wanted, dy.float(), materialize_grads=True)
        rows = [_by_row(y.detach(), dy), _by_row(dx.float(), x.detach())]
        return [torch.stack(rows), *(gradient.float() for gradient in of_weights)]

    def errors(precision: PrecisionName) -> Tensor:
        pairs = zip(passes(precision), exact, strict=True)
        passed_on, *own = (torch.dist(got, wanted).double() ** 2 for got, wanted in pairs)
        return torch.stack([passed_on, sum(own, torch.zeros_like(passed_on))])

    exact = passes("fp32")
    return torch.stack([errors(precision) for precision in options])


def _by_row(values: Tensor, direction: Tensor) -> Tensor:
    """Row-wise dot products. It overwrites `values`, which may be as large as the logits."""
    return values.mul_(direction).sum(-1).double().flatten()


def _factor(
    trials: Trials, applied: Applied, options: Choices, sums: Mapping[str, Tensor]
) -> float:
    """Makes the estimates add up to the squared error measured with the cheapest options."""
    finite = {name: parts[-1] for name, parts in sums.items() if parts[-1].isfinite().all()}
    passed_on, own = (sum(float(parts[i]) for parts in finite.values()) for i in (0, 1))
    applied.set({name: options[name][-1] for name in finite})
    trials.warm_up(switch.precision for switch in applied.switches.values())
    unexplained = (trials.measure()[0] * trials.size) ** 2 - own
    return unexplained / passed_on if 0 < unexplained < math.inf and passed_on else 0.0


def _detached(call: Call) -> Call:
    args = [arg.detach() if isinstance(arg, Tensor) else arg for arg in call.args]
    return call._replace(x=call.x.detach(), args=args)

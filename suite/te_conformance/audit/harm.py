"""Estimates the harm of every precision in every layer, from one pass over the batches.

A layer is run again on the same input in each precision. Each row of the change in its output,
times the gradient that arrives there, is that row's first-order effect on the result. Rounding
errors are independent, so the squares add up.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from te_conformance.audit.errors import AuditError
from te_conformance.audit.layers import main_output
from te_conformance.audit.switches import Switch
from te_conformance.audit.trials import Progress, Trials
from te_conformance.audit.watching import on_gradient
from te_conformance.store.plans import PrecisionName

Harm = dict[str, dict[PrecisionName, float]]


def estimate(
    trials: Trials,
    switches: Mapping[str, Switch],
    options: Mapping[str, Sequence[PrecisionName]],
    progress: Progress,
) -> Harm:
    """The switches must stand at FP32."""
    sums = {
        name: torch.zeros(len(wanted), dtype=torch.float64, device=switches[name].layer.device)
        for name, wanted in options.items()
    }

    def compare(name: str, _: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        y = main_output(output)
        if not torch.is_grad_enabled():
            return output
        run = partial(_output_in, switches[name], args, kwargs)
        changes = [(run(precision) - y.detach().float()).bfloat16() for precision in options[name]]

        def weigh(dy: Tensor) -> None:
            rows = torch.stack([(dy.float() * change).sum(-1).flatten() for change in changes])
            sums[name] += rows.double().square().sum(1)

        if not y.requires_grad:  # A frozen layer's error matters too.
            y = y.detach().requires_grad_().clone()
        on_gradient(y, weigh)
        return y if isinstance(output, Tensor) else (y, *output[1:])

    with ExitStack() as hooks, torch.enable_grad():
        for name in options:
            module, hook = switches[name].layer.module, partial(compare, name)
            hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        for index in range(len(trials.batches)):
            progress(f"weighing each layer's error, batch {index + 1}/{len(trials.batches)}")
            with trials.running(index) as (loss, output):
                # A random projection of the output changes by as much as the output, on average.
                result = output @ torch.randn_like(output) if output.numel() else loss
                if not result.requires_grad:
                    raise AuditError(f"no gradient leads from the {trials.budget.on} to any layer")
                result.backward()
    return {
        name: dict(zip(wanted, sums[name].nan_to_num(math.inf, math.inf).tolist(), strict=True))
        for name, wanted in options.items()
    }


@torch.no_grad()
def _output_in(switch: Switch, args: Any, kwargs: Any, precision: PrecisionName) -> Tensor:
    # Without the weight cache of TE's `is_first_microbatch`, which belongs to the real pass.
    kwargs = {key: value for key, value in kwargs.items() if key != "is_first_microbatch"}
    if precision == "fp8_delayed":
        # A first run sets the scales. Activation checkpointing must not count what that run saves.
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
            switch.run(precision, *args, **kwargs)
    return main_output(switch.run(precision, *args, **kwargs)).float()

"""Estimates each layer's sensitivity ("harm") to each precision, in one pass over the batches.

Each layer is rerun on the same input in each precision. The change in an output row, times that
row's gradient, is its first-order effect on the result. Rounding errors are independent, so their
squares add.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from te_conformance.audit.errors import AuditError
from te_conformance.audit.switches import Switch, intercepting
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
    """All switches must be set to FP32. Layers that receive no gradient are omitted."""
    sums: dict[str, Tensor] = {}

    def compare(name: str, y: Tensor, args: Any, kwargs: Any) -> Tensor:
        if not torch.is_grad_enabled():
            return y
        outputs = (switches[name].output_in(p, args, kwargs) for p in options[name])
        changes = [(output - y.detach()).bfloat16() for output in outputs]

        def weigh(dy: Tensor) -> None:
            rows = torch.stack([(dy.float() * change).sum(-1).flatten() for change in changes])
            sums[name] = sums.get(name, 0) + rows.double().square().sum(1)

        if not y.requires_grad:  # A frozen layer's error matters too.
            y = y.detach().requires_grad_().clone()
        on_gradient(y, weigh)
        return y

    with intercepting(switches, compare), torch.enable_grad():
        for index in range(len(trials.batches)):
            progress(f"estimating each layer's error, batch {index + 1}/{len(trials.batches)}")
            with trials.running(index) as (loss, output):
                # A random projection preserves the norm of the output error, on average.
                result = output @ torch.randn_like(output) if output.numel() else loss
                if not result.requires_grad:
                    raise AuditError(f"no gradient leads from the {trials.budget.on} to any layer")
                result.backward()
    return {
        name: dict(zip(options[name], harms.nan_to_num(math.inf, math.inf).tolist(), strict=True))
        for name, harms in sums.items()
    }

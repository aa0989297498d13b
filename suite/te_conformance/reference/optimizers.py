"""One step of Adam and of SGD in float64. State and settings have the names that TE gives them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

State = Mapping[str, Tensor]
"""A parameter's `weight`, in the highest precision in which it is kept, and its moments."""


class Sum(NamedTuple):
    value: Tensor
    size: Tensor
    """What a rounding error is relative to. It exceeds the value where terms cancel."""

    @staticmethod
    def of(*terms: "Tensor | Sum") -> "Sum":
        sums = [term if isinstance(term, Sum) else Sum(term, term.abs()) for term in terms]
        values, sizes = zip(*sums, strict=True)
        return Sum(sum(values[1:], values[0]), sum(sizes[1:], sizes[0]))

    def times(self, factor: float | Tensor) -> "Sum":
        return Sum(self.value * factor, (self.size * factor).abs())


def adam(state: State, gradient: Tensor, settings: Mapping[str, Any], count: int) -> dict[str, Sum]:
    """Step number `count` of Adam. `adam_w_mode` decouples the weight decay, as in AdamW."""
    weight, (beta1, beta2) = state["weight"], settings["betas"]
    decay, decoupled = settings["weight_decay"] * weight, settings.get("adam_w_mode", True)
    pull = Sum.of(gradient) if decoupled else Sum.of(gradient, decay)
    square = Sum(pull.value**2, pull.value.abs() * pull.size)
    zero = torch.zeros_like(weight)
    first = Sum.of(beta1 * state.get("exp_avg", zero), pull.times(1 - beta1))
    second = Sum.of(beta2 * state.get("exp_avg_sq", zero), square.times(1 - beta2))

    corrected = settings.get("bias_correction", True)
    seen1, seen2 = (1 - beta**count if corrected else 1 for beta in (beta1, beta2))
    direction = first.times(1 / seen1 / ((second.value / seen2).sqrt() + settings["eps"]))
    # Terms also cancel under the root, and in 1 - beta ** count. A fast power errs by 7 roundings.
    cancelled = (second.size / second.value).nan_to_num(1) + (1 / (1 - beta1) + 1 / (1 - beta2)) / 2
    direction = Sum(direction.value, direction.size * cancelled)
    step = Sum.of(direction, decay) if decoupled else direction
    new = Sum.of(weight, step.times(-settings["lr"]))
    return {"weight": new, "exp_avg": first, "exp_avg_sq": second}


def sgd(state: State, gradient: Tensor, settings: Mapping[str, Any], _: int) -> dict[str, Sum]:
    """As `torch.optim.SGD` defines it: a parameter's first gradient starts its momentum."""
    weight, momentum = state["weight"], settings.get("momentum", 0)
    decay, decays_last = settings["weight_decay"] * weight, settings.get("wd_after_momentum")
    step = velocity = pull = Sum.of(gradient) if decays_last else Sum.of(gradient, decay)
    if momentum:
        if "momentum_buffer" in state:
            damped = pull.times(1 - settings.get("dampening", 0))
            velocity = Sum.of(momentum * state["momentum_buffer"], damped)
        step = Sum.of(pull, velocity.times(momentum)) if settings.get("nesterov") else velocity
    step = Sum.of(step, decay) if decays_last else step
    new = {"weight": Sum.of(weight, step.times(-settings["lr"]))}
    return new | {"momentum_buffer": velocity} if momentum else new


def with_remainder(rounded: Tensor, remainder: Tensor) -> Tensor:
    """Rebuilds an FP32 master weight from its BF16 value and a `remainder` in FP32 ulps."""
    return (rounded.float().view(torch.int32) + remainder.int()).view(torch.float32)

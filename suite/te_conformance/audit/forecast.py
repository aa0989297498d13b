"""Predicts the error that a choice of precisions will cause on unseen batches.

Rounding error changes the loss through a systematic second-order term, and a first-order term of
random sign. On a few thousand rows the latter is as large as the differences between plans. So each
batch runs twice, the second time with every layer's error negated: averaging the two runs cancels
the first-order term.
"""

import math
from collections import deque
from collections.abc import Mapping
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from te_conformance.audit.layers.base import Call
from te_conformance.audit.switches import Switch, intercepting
from te_conformance.audit.trials import Trials

CONFIDENCE = 0.95  # Probability that as many new batches stay within the budget.
DRIFT = (
    0.1  # Relative variation of the systematic error from batch to batch (docs/audit-reference.md).
)
CHANCE = 2.0  # A first-order term above this many standard errors is treated as systematic.


class Forecast(NamedTuple):
    error: float
    batches: int
    noise: float = 0.0
    """The standard error of the first-order term."""

    @property
    def spread(self) -> float:
        """Includes the systematic error's variation in both the measured and the new batches."""
        return math.hypot(self.noise, DRIFT * self.error * math.sqrt(2 / self.batches))

    @property
    def at_most(self) -> float:
        return self.error + NormalDist().inv_cdf(CONFIDENCE) * self.spread

    def __str__(self) -> str:
        return f"{self.error:.3%}, and at most {self.at_most:.3%}"


def forecast(trials: Trials, switches: Mapping[str, Switch], harm: float) -> Forecast:
    """Forecasts the current precisions. `harm` is the sum of their estimated squared errors."""
    if trials.budget.on != "loss":  # A norm has no random-sign term to cancel.
        return Forecast(trials.measure()[0], len(trials.batches))
    runs = [_both_ways(trials, switches, index) for index in range(len(trials.batches))]
    total = trials.reference_loss * len(runs)
    real, mirrored = (sum(losses) / total - 1 for losses in zip(*runs, strict=True))
    steady, noise = (real + mirrored) / 2, math.sqrt(harm) / abs(total)
    if abs(real - steady) <= CHANCE * noise:
        return Forecast(abs(steady), len(runs), noise)
    return Forecast(abs(real), len(runs), math.sqrt(2) * noise)  # Both old and new batches have it.


@torch.no_grad()
def _both_ways(trials: Trials, switches: Mapping[str, Switch], index: int) -> tuple[float, float]:
    """A batch's loss, and its loss with every layer's rounding error negated."""
    planned = {switch: switch.precision for switch in switches.values()}
    errors: dict[str, deque[Tensor]] = {name: deque() for name in switches}
    strayed = False

    def record(name: str, y: Tensor, call: Call) -> Tensor:
        exact = switches[name].rerun("fp32", call)
        errors[name].append((y - exact).bfloat16())
        return y

    def negate(name: str, y: Tensor, *_: object) -> Tensor:
        nonlocal strayed
        if errors[name] and (error := errors[name].popleft()).shape == y.shape:
            return (y - error).to(y.dtype)
        strayed = True  # For example, an MoE router sent different rows to this expert.
        return y

    with intercepting(switches, record), trials.running(index) as (real, _):
        pass
    try:
        for switch in planned:
            switch.precision = "fp32"
        with intercepting(switches, negate), trials.running(index) as (mirrored, _):
            return real.item(), (real if strayed else mirrored).item()
    finally:
        for switch, precision in planned.items():
            switch.precision = precision

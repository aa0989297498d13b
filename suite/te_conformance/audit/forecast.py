"""Says what error a choice of precisions will cause on batches that have not been seen.

Rounding moves a loss in two ways. Its curvature adds a steady amount. Its slope adds an amount of
either sign, which on a few thousand rows is as large as the gaps between plans. So each batch runs
twice, the second time with every layer's error negated: in the mean of the two, the slope cancels.
"""

import math
from collections import deque
from collections.abc import Mapping
from statistics import NormalDist
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_conformance.audit.switches import Switch, intercepting
from te_conformance.audit.trials import Trials

CONFIDENCE = 0.95  # That as many new batches stay within the budget.
DRIFT = 0.1  # How much the steady part differs between batches: docs/audit.md has a measurement.
CHANCE = 2.0  # A slope of more standard errors is no luck, and new batches will have it too.


class Forecast(NamedTuple):
    error: float
    noise: float = 0.0
    """The standard error that the slope adds."""

    @property
    def spread(self) -> float:
        return math.hypot(self.noise, DRIFT * self.error)

    @property
    def at_most(self) -> float:
        return self.error + NormalDist().inv_cdf(CONFIDENCE) * self.spread

    def __str__(self) -> str:
        return f"{self.error:.3%}, and at most {self.at_most:.3%}"


def forecast(trials: Trials, switches: Mapping[str, Switch], harm: float) -> Forecast:
    """For the switches as they stand, whose estimated harms add up to `harm`."""
    if trials.budget.on == "output":  # A norm has no sign, so it is steady as it is.
        return Forecast(trials.measure()[0])
    runs = [_both_ways(trials, switches, index) for index in range(len(trials.batches))]
    total = trials.reference_loss * len(runs)
    real, mirrored = (sum(losses) / total - 1 for losses in zip(*runs, strict=True))
    steady, noise = (real + mirrored) / 2, math.sqrt(harm) / abs(total)
    if abs(real - steady) <= CHANCE * noise:
        return Forecast(abs(steady), noise)
    return Forecast(abs(real), math.sqrt(2) * noise)  # These batches' luck, and the new ones'.


@torch.no_grad()
def _both_ways(trials: Trials, switches: Mapping[str, Switch], index: int) -> tuple[float, float]:
    """A batch's loss as it really is, and with the opposite error in every layer."""
    planned = {switch: switch.precision for switch in switches.values()}
    errors: dict[str, deque[Tensor]] = {name: deque() for name in switches}
    strayed = False

    def record(name: str, y: Tensor, args: Any, kwargs: Any) -> Tensor:
        exact = switches[name].output_in("fp32", args, kwargs)
        errors[name].append((y - exact).bfloat16())
        return y

    def negate(name: str, y: Tensor, *_: object) -> Tensor:
        nonlocal strayed
        if errors[name] and (error := errors[name].popleft()).shape == y.shape:
            return (y - error).to(y.dtype)
        strayed = True  # As when a router sends other rows to an expert.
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

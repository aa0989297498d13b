"""Greedy search for the fastest precisions within an error budget, confirmed by trial runs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from te_conformance.store.plans import PrecisionName

Precisions = dict[str, PrecisionName]

# The cost of a FLOP. Each format's tensor-core peak is twice the next one's, with TF32 for FP32.
# FP16 is as fast as BF16 but needs loss scaling, so it is chosen only where its bits matter.
COST: dict[PrecisionName, float] = {
    "fp8_current": 1,
    "fp8_delayed": 1,
    "bf16": 2,
    "fp16": 2.5,
    "fp32": 4,
}
CLOSE = 0.97  # Trial runs cannot resolve errors that are closer than this ratio.


class Step(NamedTuple):
    """Takes one layer down to a cheaper precision."""

    price: float
    """Harm added for each unit of time saved."""
    layer: str
    before: PrecisionName
    after: PrecisionName
    added: float


class Try(NamedTuple):
    allowance: float
    """The total estimated harm allowed."""
    spent: float


def cheapest(
    harm: Mapping[str, Mapping[PrecisionName, float]],
    flops: Mapping[str, int],
    spends: Callable[[Precisions], float],
) -> Precisions:
    """`spends` runs a trial and returns the fraction of the budget that it used."""
    steps = [step for name in harm for step in _steps(name, harm[name], flops[name])]
    steps.sort(key=lambda step: step.price)
    start: Precisions = dict.fromkeys(harm, "fp32")

    @cache
    def trial(*precisions: PrecisionName) -> float:
        spent = spends(dict(zip(start, precisions, strict=True)))
        return max(spent, 1e-3) if spent < 1e3 else 1e3  # Also catches NaN, for the log below.

    def attempt(allowance: float) -> Try:
        return Try(allowance, trial(*_within(allowance, steps, start).values()))

    if (over := attempt(math.inf)).spent <= 1:
        return _within(math.inf, steps, start)
    under = over = Try(sum(step.added for step in steps), over.spent)
    while under.spent > 1 and under.allowance > 0:  # Error grows at least as sqrt(harm).
        over, under = under, attempt(under.allowance / (2 * under.spent) ** 2)
    while under.spent < CLOSE and 0 < under.allowance < CLOSE * over.allowance:
        tried = attempt(_between(under, over))
        under, over = (tried, over) if tried.spent <= 1 else (under, tried)
    return _within(under.allowance, steps, start)


def _between(under: Try, over: Try) -> float:
    """Power-law interpolation to just under the budget, kept away from both endpoints."""
    way = math.log((1 + CLOSE) / 2 / under.spent) / math.log(over.spent / under.spent)
    return under.allowance * (over.allowance / under.allowance) ** min(max(way, 0.1), 0.9)


def _within(allowance: float, steps: Sequence[Step], start: Precisions) -> Precisions:
    """Takes steps in order, skipping any that exceed the remaining allowance."""
    precisions = dict(start)
    for step in steps:
        if precisions[step.layer] == step.before and step.added < allowance:
            precisions[step.layer] = step.after
            allowance -= step.added
    return precisions


def _steps(layer: str, harm: Mapping[PrecisionName, float], flops: int) -> Iterator[Step]:
    """Steps down from FP32, always with the least harm per time saved, so prices only rise."""
    now: PrecisionName = "fp32"
    while offers := [
        Step(added / (flops * (COST[now] - COST[lower])), layer, now, lower, added)
        for lower in harm
        if COST[lower] < COST[now] and math.isfinite(added := harm[lower] - harm.get(now, 0.0))
    ]:
        yield (step := min(offers))
        now = step.after

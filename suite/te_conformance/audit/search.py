"""Spends an error budget where it saves the most time. Estimates order the steps; trials decide."""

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
CLOSE = 0.97  # Trials cannot tell errors apart that are nearer to each other.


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
    """Of estimated harm."""
    spent: float


def cheapest(
    harm: Mapping[str, Mapping[PrecisionName, float]],
    flops: Mapping[str, int],
    spends: Callable[[Precisions], float],
) -> Precisions:
    """`spends` runs a trial, and gives the share of the budget that it used."""
    steps = [step for name in harm for step in _steps(name, harm[name], flops[name])]
    steps.sort(key=lambda step: step.price)
    start: Precisions = dict.fromkeys(harm, "fp32")

    @cache
    def trial(*precisions: PrecisionName) -> float:
        spent = spends(dict(zip(start, precisions, strict=True)))
        return max(spent, 1e-3) if spent < 1e3 else 1e3  # NaN too: the guesses need a logarithm.

    def attempt(allowance: float) -> Try:
        return Try(allowance, trial(*_within(allowance, steps, start).values()))

    if (over := attempt(math.inf)).spent <= 1:
        return _within(math.inf, steps, start)
    under = over = Try(sum(step.added for step in steps), over.spent)
    while under.spent > 1 and under.allowance > 0:  # An error grows at least as the root of harm.
        over, under = under, attempt(under.allowance / (2 * under.spent) ** 2)
    while under.spent < CLOSE and 0 < under.allowance < CLOSE * over.allowance:
        tried = attempt(_between(under, over))
        under, over = (tried, over) if tried.spent <= 1 else (under, tried)
    return _within(under.allowance, steps, start)


def _between(under: Try, over: Try) -> float:
    """Where a power law through both nearly spends the budget, but never right beside either."""
    way = math.log((1 + CLOSE) / 2 / under.spent) / math.log(over.spent / under.spent)
    return under.allowance * (over.allowance / under.allowance) ** min(max(way, 0.1), 0.9)


def _within(allowance: float, steps: Sequence[Step], start: Precisions) -> Precisions:
    """A step that is too large is passed over, since smaller ones behind it may still fit."""
    precisions = dict(start)
    for step in steps:
        if precisions[step.layer] == step.before and step.added < allowance:
            precisions[step.layer] = step.after
            allowance -= step.added
    return precisions


def _steps(layer: str, harm: Mapping[PrecisionName, float], flops: int) -> Iterator[Step]:
    """From FP32 down, always by the best bargain, so that prices only rise."""
    now: PrecisionName = "fp32"
    while offers := [
        Step(added / (flops * (COST[now] - COST[lower])), layer, now, lower, added)
        for lower in harm
        if COST[lower] < COST[now] and math.isfinite(added := harm[lower] - harm.get(now, 0.0))
    ]:
        yield (step := min(offers))
        now = step.after

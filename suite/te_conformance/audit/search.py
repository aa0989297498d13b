"""Greedy search for the fastest precisions within an error budget, confirmed by trial runs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from te_conformance.spec import PrecisionName, is_fp8

Precisions = dict[str, PrecisionName]

# The cost of a FLOP. Each format's tensor-core peak is twice the next one's, with TF32 for FP32.
# FP16 is as fast as BF16 but needs loss scaling, so it is chosen only where its bits matter.
# The block recipes' costs are not measured. They only rank a finer recipe after a coarser one.
COST: dict[PrecisionName, float] = {
    "fp8_current": 1,
    "fp8_delayed": 1,
    "block_scaling": 1.1,
    "mxfp8": 1.2,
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


def best(
    harm: Mapping[str, Mapping[PrecisionName, float]],
    flops: Mapping[str, int],
    spends: Callable[[Precisions], float],
    widest: Precisions,
    fitting: Sequence[Precisions],
) -> Precisions:
    """Searches from `widest`, and also from the best of `fitting` if that one is faster."""
    found = cheapest(harm, flops, spends, widest)
    rival = max(fitting, key=lambda precisions: in_fp8(precisions, flops), default=found)
    if in_fp8(found, flops) >= in_fp8(rival, flops) and _cost(found, flops) <= _cost(rival, flops):
        return found
    return cheapest(harm, flops, spends, rival)


def in_fp8(precisions: Precisions, flops: Mapping[str, int]) -> int:
    return sum(flops[name] for name, precision in precisions.items() if is_fp8(precision))


def cheapest(
    harm: Mapping[str, Mapping[PrecisionName, float]],
    flops: Mapping[str, int],
    spends: Callable[[Precisions], float],
    start: Precisions,
) -> Precisions:
    """`spends` runs a trial and returns the fraction of the budget that it used."""
    steps = [step for name in harm for step in _steps(name, harm[name], flops[name], start[name])]
    steps.sort(key=lambda step: step.price)

    def within(allowance: float) -> Precisions:
        """One large layer, such as the head, can be worth more than the small ones it displaces."""
        greedy, skipped = _within(allowance, steps, start)
        others = (sorted(steps, key=lambda step: step.layer != layer) for layer in skipped[:1])
        plans = [greedy, *(_within(allowance, order, start)[0] for order in others)]
        return min(plans, key=lambda precisions: _cost(precisions, flops))

    @cache
    def trial(*precisions: PrecisionName) -> float:
        spent = spends(dict(zip(start, precisions, strict=True)))
        return max(spent, 1e-3) if spent < 1e3 else 1e3  # Also catches NaN, for the log below.

    def attempt(allowance: float) -> Try:
        return Try(allowance, trial(*within(allowance).values()))

    if (over := attempt(math.inf)).spent <= 1:
        return within(math.inf)
    under = over = Try(sum(step.added for step in steps), over.spent)
    while under.spent > 1 and under.allowance > 0:  # Error grows at least as sqrt(harm).
        over, under = under, attempt(under.allowance / (2 * under.spent) ** 2)
    while under.spent < CLOSE and 0 < under.allowance < CLOSE * over.allowance:
        tried = attempt(_between(under, over))
        under, over = (tried, over) if tried.spent <= 1 else (under, tried)
    return within(under.allowance)


def _between(under: Try, over: Try) -> float:
    """Power-law interpolation to just under the budget, kept away from both endpoints."""
    way = math.log((1 + CLOSE) / 2 / under.spent) / math.log(over.spent / under.spent)
    return under.allowance * (over.allowance / under.allowance) ** min(max(way, 0.1), 0.9)


def _cost(precisions: Precisions, flops: Mapping[str, int]) -> float:
    return sum(COST[precision] * flops[name] for name, precision in precisions.items())


def _within(
    allowance: float, steps: Sequence[Step], start: Precisions
) -> tuple[Precisions, list[str]]:
    """Takes steps in order. Also returns the layers whose step exceeded what was left."""
    precisions, skipped = dict(start), []
    for step in steps:
        if precisions[step.layer] == step.before and step.added < allowance:
            precisions[step.layer] = step.after
            allowance -= step.added
        else:
            skipped.append(step.layer)
    return precisions, skipped


def _steps(
    layer: str, harm: Mapping[PrecisionName, float], flops: int, now: PrecisionName
) -> Iterator[Step]:
    """The reductions in precision, ordered by the error that each adds for the time it saves."""
    while offers := [
        Step(added / (flops * (COST[now] - COST[lower])), layer, now, lower, added)
        for lower in harm
        if COST[lower] < COST[now] and math.isfinite(added := harm[lower] - harm.get(now, 0.0))
    ]:
        yield (step := min(offers))
        now = step.after

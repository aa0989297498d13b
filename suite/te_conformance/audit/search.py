"""Spends an error budget where it saves the most time. Estimates order the steps; trials decide."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from te_conformance.store.plans import PrecisionName, is_fp8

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
SECOND_CHANCES = 3  # Each costs a trial, and gains one layer at most.


class Step(NamedTuple):
    """Takes one layer down to a cheaper precision."""

    price: float
    """Harm added for each unit of time saved."""
    layer: str
    precision: PrecisionName


def cheapest(
    harm: Mapping[str, Mapping[PrecisionName, float]],
    flops: Mapping[str, int],
    fits: Callable[[Precisions], bool],
) -> Precisions:
    steps = [step for name in harm for step in _steps(name, harm[name], flops[name])]
    steps.sort(key=lambda step: step.price)

    def after(taken: Iterable[Step]) -> Precisions:
        start: Precisions = dict.fromkeys(harm, "fp32")
        return start | {step.layer: step.precision for step in taken}

    if fits(after(steps)):
        return after(steps)
    count = bisect_left(range(1, len(steps)), True, key=lambda n: not fits(after(steps[:n])))
    taken = steps[:count]
    # The step that broke the budget may be a large one, with small ones behind it that still fit.
    for step in [step for step in steps[count + 1 :] if is_fp8(step.precision)][:SECOND_CHANCES]:
        if fits(after([*taken, step])):
            taken.append(step)
    return after(taken)


def _steps(layer: str, harm: Mapping[PrecisionName, float], flops: int) -> Iterator[Step]:
    """From FP32 down, always by the best bargain, so that prices only rise."""
    cost, suffered = COST["fp32"], 0.0
    while offers := [
        Step((added - suffered) / (flops * (cost - COST[precision])), layer, precision)
        for precision, added in harm.items()
        if COST[precision] < cost and math.isfinite(added)
    ]:
        yield (step := min(offers))
        cost, suffered = COST[step.precision], harm[step.precision]

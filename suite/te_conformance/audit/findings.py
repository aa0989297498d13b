"""Detects FP8 range and scaling problems in an operand's readings."""

import math
from dataclasses import dataclass
from typing import Literal

from te_conformance.audit.readings import Reading
from te_conformance.reference.formats import FORMATS

Kind = Literal["not finite", "outliers", "collapsed scale", "stale scale", "tiny gradient"]

# Rounding to m mantissa bits moves a normal number by at most 2^-(m+1) of itself. A larger error
# can only come from values that lie under the format's range.
BULK_ERROR = {name: 2.0 ** -(format.mantissa_bits + 1) for name, format in FORMATS.items()}
# Delayed scaling clips a little whenever amax grows; docs/calibration.md has figures.
STALE_REACH = 16.0
# FP16's smallest subnormal. Unscaled E5M2 cannot hold anything below 256 times this.
TINY = 2.0**-24


@dataclass(frozen=True)
class Finding:
    kind: Kind
    operand: str
    detail: str
    step: int | None = None
    """When a `Watch` saw it, counted from 0."""

    @property
    def without_step(self) -> str:
        return f"{self.kind} ({self.operand}: {self.detail})"

    def __str__(self) -> str:
        when = "" if self.step is None else f" in step {self.step}"
        return f"{self.kind}{when} ({self.operand}: {self.detail})"


def judge(operand: str, now: Reading, before: Reading | None = None) -> list[Finding]:
    if not math.isfinite(now.amax):
        return [Finding("not finite", operand, f"amax is {now.amax}")]
    found, limit = [], BULK_ERROR[now.format]
    lost = f"{now.flushed:.0%} of values flush to zero"
    if now.fresh_bulk_error > limit:
        found.append(Finding("outliers", operand, f"with amax {now.amax:.3g}, {lost}"))
    if now.reach > STALE_REACH:
        found.append(Finding("stale scale", operand, f"scaled amax is {now.reach:.3g}x FP8's max"))
    elif before and before.scale == now.scale == 1 and before.amax > 0 and now.reach != 1:
        found.append(Finding("stale scale", operand, "it has stayed at 1"))
    elif now.reach < 1 and now.bulk_error > limit + now.fresh_bulk_error:
        found.append(Finding("collapsed scale", operand, f"at {now.scale:.3g}, {lost}"))
    if operand.endswith("gradient") and 0 < now.amax < TINY:
        found.append(Finding("tiny gradient", operand, f"amax is {now.amax:.3g}"))
    return found

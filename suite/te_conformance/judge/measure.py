"""A measured value and its limits."""

import math
from collections.abc import Callable
from dataclasses import dataclass

SHOWN = 6


@dataclass(frozen=True)
class Measure:
    """`got` must lie within `low` and `high`, for the reason in `why`."""

    subject: str
    got: float
    why: str
    low: float = -math.inf
    high: float = math.inf
    best: float = 0.0
    """What a flawless result would measure."""
    where: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "got", float(self.got))  # Accepts one-element tensors.

    @property
    def passed(self) -> bool:
        return self.low <= self.got <= self.high  # NaN fails.

    @property
    def used(self) -> float:
        """The fraction of the tolerance used: 0 at `best`, 1 at the limit."""
        if self.got == self.best:
            return 0.0
        room = (self.high if self.got > self.best else self.low) - self.best
        return (self.got - self.best) / room if room and math.isfinite(self.got) else math.inf

    @property
    def allowed(self) -> str:
        if self.low == -math.inf:
            return f"at most {self.high:.5g}"
        if self.high == math.inf:
            return f"at least {self.low:.5g}"
        return f"{self.low:.5g} to {self.high:.5g}"

    def __str__(self) -> str:
        lines = [f"{self.subject}: got {self.got:.5g}, allowed {self.allowed}"]
        if self.where:
            lines.append(f"  where: {self.where}")
        return "\n".join([*lines, f"  why this limit: {self.why}"])


class Expectations:
    """Asserts that measures are within their limits, and records those closest to a limit."""

    def __init__(self, is_excused: Callable[[str], bool] = lambda _: False) -> None:
        """A miss that a known issue explains does not end the check."""
        self.closest: dict[str, Measure] = {}
        self.is_excused, self.has_raised = is_excused, False

    def __call__(self, *measures: Measure) -> None:
        __tracebackhide__ = True
        if not measures:
            raise AssertionError("nothing was measured")
        self.record(*measures)
        missed = [str(measure) for measure in measures if not measure.passed]
        if missed := [text for text in missed if not self.is_excused(text)]:
            self.has_raised = True
            more = [f"and {len(missed) - SHOWN} more"] if len(missed) > SHOWN else []
            raise AssertionError("\n".join(missed[:SHOWN] + more))

    def record(self, *measures: Measure) -> None:
        for measure in measures:
            if (measure.low, measure.high) == (-math.inf, math.inf):
                raise ValueError(f"{measure.subject!r} cannot fail: give it `low` or `high`")
            before = self.closest.get(measure.subject, measure)
            self.closest[measure.subject] = max(
                before, measure, key=lambda m: (not m.passed, m.used)
            )

"""The guard's rules for raising a layer's precision and for lowering it again."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from te_conformance.audit.findings import STALE_REACH

LOSS_MEMORY = 20  # Steps that the running mean and deviation cover.
# A spike must exceed both: the first alone fires on a flat loss, the second on a noisy one.
SPIKE_DEVIATIONS, SPIKE_OVER_MEAN = 8.0, 1.0


@dataclass
class LossTrend:
    count: int = 0
    mean: float = 0.0
    deviation: float = 0.0

    def observe(self, loss: float) -> str | None:
        """Describes a loss spike or a non-finite loss; None if the loss is normal."""
        if not math.isfinite(loss):
            return "the loss is not finite"
        room = max(SPIKE_DEVIATIONS * self.deviation, SPIKE_OVER_MEAN * abs(self.mean))
        spike = self.count >= LOSS_MEMORY and loss > self.mean + room
        cause = f"the loss jumped from {self.mean:.3g} to {loss:.3g}" if spike else None
        loss = self.mean + room if spike else loss  # Clip, so that spikes hide no others.
        self.count += 1
        weight = 1 / min(self.count, LOSS_MEMORY)
        self.mean += weight * (loss - self.mean)
        self.deviation += weight * (abs(loss - self.mean) - self.deviation)
        return cause


@dataclass
class LayerState:
    """One bad step raises the precision; `patience` stable ones lower it, with doubling backoff."""

    raised: bool = False
    times_raised: int = 0
    calm: int = 0
    amaxes: dict[str, float] = field(default_factory=dict)

    def observe(self, cause: str | None, amaxes: Mapping[str, float], patience: int) -> str | None:
        """The reason to switch the layer's precision now, or None."""
        usable = {operand: amax for operand, amax in amaxes.items() if 0 < amax < math.inf}
        steady = all(
            1 / STALE_REACH <= amax / self.amaxes.get(operand, amax) <= STALE_REACH
            for operand, amax in usable.items()
        )
        self.amaxes |= usable
        self.calm = self.calm + 1 if steady and not cause else 0
        if cause and not self.raised:
            self.raised, self.times_raised = True, self.times_raised + 1
            return cause
        if self.raised and self.calm >= patience * 2 ** (self.times_raised - 1):
            self.raised = False
            return f"stable for {self.calm} checks"
        return None

"""Pass criteria for a training run. docs/calibration.md has what runs reach."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from torch import Tensor

from te_conformance.judge.measure import Measure
from te_conformance.reference.formats import FORMATS
from te_conformance.spec import Recipe


@dataclass(frozen=True)
class Limits:
    loss: float
    continued: int
    gap: float
    """The allowed relative difference between the mean FP8 and BF16 losses."""


LIMITS = {
    "small": Limits(loss=0.3, continued=30, gap=0.1),
    "standard": Limits(loss=0.9, continued=20, gap=0.2),
    "megatron": Limits(loss=0.5, continued=12, gap=0.05),
}

RECENT_STEPS = 20
# Healthy peaks stay within a few binades of the maximum. A scale frozen at 1 leaves a weight
# 12 binades under it.
COLLAPSED = 2.0**-6
# With delayed scaling, a growing tensor slightly exceeds its amax history at every step.
SATURATING = 1.25


def judge_loss(loss: float, size: str, floor: float, without_attention: float) -> Measure:
    why = (
        f"a model without working attention stays above {without_attention:.2f}, and only one "
        f"that sees future tokens gets under {floor:.3f}"
    )
    return Measure("final loss", loss, why, low=floor, high=LIMITS[size].loss, best=2 * floor)


def judge_continuations(continued: int, prompts: int, size: str) -> Measure:
    why = "a model that has learnt the task continues nearly every prompt without a wrong token"
    subject = f"right continuations out of {prompts}"
    return Measure(subject, continued, why, low=LIMITS[size].continued, best=prompts)


def judge_gap(fp8: Sequence[float], bf16: Sequence[float], size: str) -> Measure:
    gap = LIMITS[size].gap
    why = "from the same weights and batches, FP8 differs from BF16 about as much as two seeds do"
    ratio = fmean(fp8) / fmean(bf16)
    return Measure("mean loss, FP8 over BF16", ratio, why, low=1 - gap, high=1 + gap, best=1)


def largest_value(operand: str, recipe: Recipe) -> float:
    return FORMATS[recipe.format_of("gradient" if operand.endswith("gradient") else "input")].max


def judge_amaxes(amaxes: Mapping[str, Tensor]) -> list[Measure]:
    """Checks that gradient amaxes change. A BF16 weight's amax can legitimately stay constant."""
    why = "gradients change during training, so a constant amax means that it is not being updated"
    return [
        Measure(f"{name}, distinct amaxes", len(steps.unique()), why, low=2, best=len(steps))
        for name, steps in amaxes.items()
        if name.endswith("gradient")
    ]


def judge_scales(peaks: Mapping[str, Tensor], recipe: Recipe) -> list[Measure]:
    why = "far below 1 the scale has collapsed and values flush to zero; above 1 they keep clipping"
    measures = []
    for name, scaled in peaks.items():
        top = largest_value(name, recipe)
        share = (scaled[-RECENT_STEPS:] / top).median().item()
        subject = f"{name}, median peak as a share of the FP8 maximum"
        measures.append(Measure(subject, share, why, low=COLLAPSED, high=SATURATING, best=1))
    return measures

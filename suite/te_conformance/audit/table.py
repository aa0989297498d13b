"""Text output of an audit: the layer table, worst first, and the verdict."""

from collections import Counter

from te_conformance.audit.planning import Survey
from te_conformance.audit.verifying import Verification
from te_conformance.audit.watching import Record

HEADINGS = [
    *("layer", "FLOPs", "ran FP8", "input amax", "saturated", "flushed", "cast error"),
    *("FP8 harm", "plan", "findings"),
]


def worst_first(survey: Survey) -> list[str]:
    return sorted(
        survey.layers,
        key=lambda name: (not survey.layers[name].findings, -survey.fp8_harm.get(name, 0.0)),
    )


def rows(survey: Survey) -> list[list[str]]:
    total, planned = sum(r.flops for r in survey.layers.values()), survey.plan.precisions
    return [
        [
            shown(name),
            f"{survey.layers[name].flops / total:.1%}",
            *_seen(survey.layers[name]),
            f"{survey.fp8_harm[name]:.2%}" if name in survey.fp8_harm else "",
            planned.get(name, "as it is"),
            "; ".join(map(str, survey.layers[name].findings)),
        ]
        for name in worst_first(survey)
    ]


def verdict(verification: Verification, where: str) -> list[str]:
    counts, budget = Counter(verification.plan.precisions.values()), verification.plan.budget
    return [
        "layers in the plan: " + ", ".join(f"{n} {name}" for name, n in counts.most_common()),
        f"verified on held-out batches, with {where}:",
        f"  {verification.fp8_share:.1%} of the layers' FLOPs ran in FP8",
        f"  the {budget.on} is {verification.error:.3%} from FP32's; {budget.limit:.3%} is allowed",
        *(str(measure) for measure in verification.measures if not measure.passed),
        "PASSED" if verification.passed else "FAILED: plan from more batches, or a smaller budget",
    ]


def shown(name: str) -> str:
    return (name if name.isprintable() else repr(name)) or "(the model)"


def _seen(record: Record) -> list[str]:
    """The worst over all operands and steps."""
    readings = [reading for history in record.readings.values() for reading in history]
    if not readings:
        return ["never called", "", "", "", ""]
    inputs = [r.amax for op, history in record.readings.items() if "input" in op for r in history]
    return [
        "yes" if record.ran_fp8 else "at times" if record.fp8_calls else "no",
        f"{max(inputs):.3g}",
        f"{max(reading.saturated for reading in readings):.1%}",
        f"{max(reading.flushed for reading in readings):.1%}",
        f"{max(reading.error for reading in readings):.1%}",
    ]

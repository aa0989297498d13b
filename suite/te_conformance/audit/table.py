"""The tables and the verdict of an audit. Each table's first row has its headings."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from te_conformance.audit.census import Census
from te_conformance.audit.planning import Candidate, Survey
from te_conformance.audit.verifying import Verification
from te_conformance.audit.watching import Record

Table = list[list[str]]
Judged = Mapping[str, tuple[Candidate, Verification]]


def worst_first(survey: Survey) -> list[str]:
    return sorted(
        survey.layers,
        key=lambda name: (not survey.layers[name].findings, -survey.fp8_harm.get(name, 0.0)),
    )


def layers(survey: Survey, census: Census) -> Table:
    total, planned = sum(r.flops for r in survey.layers.values()), survey.plan.precisions
    seen = ["ran FP8", "input amax", "saturated", "flushed", "cast error"]
    return [["layer", "FLOPs", *seen, "FP8 harm", "plan", "findings"]] + [
        [
            shown(name),
            f"{survey.layers[name].flops / total * census.coverage:.1%}",
            *_seen(survey.layers[name]),
            f"{survey.fp8_harm[name]:.2%}" if name in survey.fp8_harm else "",
            planned.get(name, "as it is"),
            "; ".join(finding.without_step for finding in survey.layers[name].findings),
        ]
        for name in worst_first(survey)
    ]


def others(census: Census) -> Table:
    """The same module of every block shares a row."""
    weights, everything = census.weight_flops, census.weight_flops + census.activations.total()
    rows = [["outside the layers", "multiplies", "share of FLOPs"]]
    for name, flops in _merged(census.other_weights.items()):
        rows.append([name, "by a weight", f"{flops / weights:.1%} of weight GEMMs"])
    for name, flops in _merged(census.activations.items()):
        rows.append([name, "activations", f"{flops / everything:.1%} of all products"])
    for name, _ in _merged((name, 0) for name in census.uncounted):
        rows.append([name, "perhaps", "unknown: no PyTorch operator reads its matrices"])
    return rows


def candidates(judged: Judged) -> Table:
    rows = [["candidate", "in FP8", "forecast at most", "held out", "verdict"]]
    for name, (candidate, held_out) in judged.items():
        fails = "fails on the held-out batches" if not held_out.passed else None
        risky = "its forecast is over the budget" if not candidate.fits else None
        errors = [f"{error:.3%}" for error in (candidate.forecast.at_most, held_out.error)]
        verdict = fails or candidate.objection or risky or "passes"
        rows.append([name, f"{held_out.fp8_share:.1%}", *errors, verdict])
    return rows


def verdict(verification: Verification, where: str) -> list[str]:
    counts, budget = Counter(verification.plan.precisions.values()), verification.plan.budget
    subject = f"the {budget.on} {'are' if budget.on == 'gradients' else 'is'}"
    return [
        "layers in the plan: " + ", ".join(f"{n} {name}" for name, n in counts.most_common()),
        f"verified on held-out batches, with {where}:",
        f"  {verification.fp8_share:.1%} of the weight GEMMs' FLOPs ran in FP8",
        f"  {subject} {verification.error:.3%} from FP32's; {budget.limit:.3%} is allowed",
        *[f"  layers that no batch reached: {len(verification.idle)}"] * bool(verification.idle),
        *(str(measure) for measure in verification.measures if not measure.passed),
        "PASSED" if verification.passed else "FAILED: plan from more batches, or a smaller budget",
    ]


def shown(name: str) -> str:
    return (name if name.isprintable() else repr(name)) or "(the model)"


def _merged(flops: Iterable[tuple[str, int]]) -> list[tuple[str, int]]:
    merged: Counter[str] = Counter()
    for name, count in flops:
        merged[shown(re.sub(r"\b\d+(?=\.)", "*", name))] += count
    return merged.most_common()


def _seen(record: Record) -> list[str]:
    """The worst reading over all operands and steps."""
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

"""Verifies a plan on held-out batches."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from te_conformance.audit import applying, fp8_state, layers
from te_conformance.audit.planning import Candidate, Survey
from te_conformance.audit.trials import Loss, Trials
from te_conformance.audit.watching import Watch
from te_conformance.judge.measure import Measure
from te_conformance.spec import is_fp8
from te_conformance.store.plans import Plan

NAMED = 5


@dataclass(frozen=True)
class Verification:
    plan: Plan
    error: float
    loss: float
    reference_loss: float
    fp8_share: float
    """The fraction of all weight GEMMs' FLOPs that actually ran in FP8."""
    astray: list[str]
    """Layers that ran in FP8 but were not planned to, or the reverse."""
    idle: list[str] = field(default_factory=list)
    """Planned layers that these batches did not reach, such as experts without tokens."""

    @property
    def measures(self) -> list[Measure]:
        budget, planned = self.plan.budget, self.plan.precisions
        return [
            Measure(
                f"relative error of the {budget.on}",
                self.error,
                "it is the plan's budget",
                high=budget.limit,
                where=f"the loss is {self.loss:.5g}, and {self.reference_loss:.5g} in FP32",
            ),
            Measure(
                "layers that did not run as planned",
                len(self.astray),
                "FP8 must run where it is planned, and nowhere else",
                high=0,
                where=", ".join(f"{n!r} (planned {planned[n]})" for n in self.astray[:NAMED]),
            ),
        ]

    @property
    def passed(self) -> bool:
        return all(measure.passed for measure in self.measures)


def verify(
    model: nn.Module,
    batches: Iterable[Any],
    loss: Loss,
    plan: Plan,
    *,
    target: str | None = None,
    as_is: bool = False,
) -> Verification:
    """Measures with the plan applied. `as_is` applies nothing and tests the model's own setup."""
    applying.check(layers.find(model), plan.precisions)
    with fp8_state.preserved(model):
        return verify_on(Trials(model, batches, loss, plan.budget), plan, target, as_is)


def verify_on(trials: Trials, plan: Plan, target: str | None, as_is: bool = False) -> Verification:
    with nullcontext() if as_is else applying.apply(trials.model, plan, target=target):
        trials.warm_up(plan.precisions.values())
        with Watch(trials.model) as watch:
            error, loss = trials.measure()
    records, in_fp8 = watch.layers, {n for n, p in plan.precisions.items() if is_fp8(p)}
    idle = [n for n in plan.layers if not (records[n].calls or n in trials.census.bypassed)]
    excused = idle if in_fp8.difference(idle) else []  # A run without any FP8 proves nothing.
    astray = [
        name
        for name in plan.layers
        if name not in excused
        and (not records[name].ran_fp8 if name in in_fp8 else records[name].fp8_calls)
    ]
    share = watch.fp8_share * trials.census.coverage
    return Verification(plan, error, loss, trials.reference_loss, share, astray, idle)


def judge(
    survey: Survey, held_out: Trials, target: str | None
) -> dict[str, tuple[Candidate, Verification]]:
    """Verifies the plan and each rule of thumb alike."""
    judged: dict[str, tuple[Candidate, Verification]] = {}
    for name, candidate in {"the plan": survey.chosen, **survey.rules}.items():
        same = (v for c, v in judged.values() if c.plan.precisions == candidate.plan.precisions)
        judged[name] = candidate, next(same, None) or verify_on(held_out, candidate.plan, target)
    return judged

"""Chooses a precision for each layer, and says why."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from te_conformance import export
from te_conformance.audit import fp8_state, harm, layers, libraries, options, rules, search
from te_conformance.audit.applying import Applied
from te_conformance.audit.errors import AuditError
from te_conformance.audit.forecast import Forecast, forecast
from te_conformance.audit.layers.base import Layer
from te_conformance.audit.options import Options
from te_conformance.audit.search import Precisions
from te_conformance.audit.trials import Loss, Progress, Trials
from te_conformance.audit.watching import Record, Watch, fp8_with
from te_conformance.spec import PRECISIONS, PrecisionName, is_fp8
from te_conformance.store.plans import Budget, Choice, Plan

DEFAULT_BUDGET = Budget()
FINER: tuple[PrecisionName, ...] = ("mxfp8", "block_scaling")


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    forecast: Forecast
    objection: str = ""
    """Why it is unfit whatever the budget."""

    @property
    def fits(self) -> bool:
        return not self.objection and self.forecast.at_most <= self.plan.budget.limit


@dataclass(frozen=True)
class Survey:
    """A plan and the measurements behind it."""

    chosen: Candidate
    rules: dict[str, Candidate]
    layers: dict[str, Record]
    """Observations of the unmodified model."""
    fp8_harm: dict[str, float]
    """Each layer's estimated share of the squared error that FP8 everywhere would cause."""

    @property
    def plan(self) -> Plan:
        return self.chosen.plan


def make_plan(
    model: nn.Module,
    batches: Iterable[Any],
    loss: Loss,
    budget: Budget = DEFAULT_BUDGET,
    *,
    target: str | None = None,
    scaling: str = "current",
    trainers: Sequence[str] = (),
    progress: Progress = lambda _: None,
) -> Plan:
    """The plan keeps to what each of `trainers` can express."""
    with fp8_state.preserved(model):
        planner = Planner(Trials(model, batches, loss, budget), target, scaling, trainers, progress)
        return planner.survey(budget.limit).plan


def uniform_plan(model: nn.Module, precision: str, budget: Budget = DEFAULT_BUDGET) -> Plan:
    """One precision wherever it can run, and BF16 where a shape rules out FP8."""
    asked = Choice.model_validate({"precision": precision}).precision
    choices = {
        name: Choice(precision="bf16", reason=problem, kind=layer.kind)
        if (problem := layer.why_not(asked))
        else Choice(precision=asked, reason="asked for", kind=layer.kind)
        for name, layer in _free_layers(model).items()
    }
    return Plan(version=2, budget=budget, layers=choices)


class Planner:
    """Measures a model once, to plan it for any limit.

    It plans units: layers that a trainer fuses, under the name of the first.
    """

    def __init__(
        self,
        trials: Trials,
        target: str | None,
        scaling: str,
        trainers: Sequence[str],
        progress: Progress,
    ) -> None:
        self._trials, self._target, self._progress = trials, target, progress
        self._fp8, self._trainers = fp8_with(scaling), _trainers(trainers, scaling)
        self._layers = _free_layers(trials.model)
        self._kinds = {name: layer.kind for name, layer in self._layers.items()}
        self._records, finer = self._watch()
        self._units = export.fused([n for n in self._layers if self._records[n].calls], trainers)
        if not self._units:
            raise AuditError("the loss called no layer whose precision can be chosen")
        self._flops = {
            unit: sum(self._records[name].flops for name in names)
            for unit, names in self._units.items()
        }
        self._options = {
            unit: options.of(
                [self._records[name] for name in names],
                {p: [records[name] for name in names] for p, records in finer.items()},
                self._fp8,
                partial(self._refusal, names),
            )
            for unit, names in self._units.items()
        }
        self._harm = self._estimate()
        self._forecasts: dict[tuple[PrecisionName, ...], Forecast] = {}

    def survey(self, limit: float) -> Survey:
        budget = Budget(on=self._trials.budget.on, limit=limit)
        by_rule = {
            rule: {u: "bf16" if u in kept else o.usual for u, o in self._options.items()}
            for rule, kept in rules.exceptions(self._flops).items()
        }
        with self._applied() as applied:
            judged = {rule: self._judged(applied, budget, p) for rule, p in by_rule.items()}
            chosen = search.best(
                {
                    unit: {p: self._harm_of(unit, p) for p in option.precisions}
                    for unit, option in self._options.items()
                },
                self._flops,
                lambda precisions: self._forecast(applied, precisions).at_most / limit,
                dict.fromkeys(self._units, "bf16" if self._trainers else "fp32"),
                [by_rule[rule] for rule, candidate in judged.items() if candidate.fits],
            )
            return Survey(
                self._judged(applied, budget, chosen), judged, self._records, self._fp8_harm()
            )

    def _refusal(self, names: Sequence[str], precision: PrecisionName) -> str | None:
        for layer in (self._layers[name] for name in names):
            problems = [t.why_not(layer.name, precision, self._kinds) for t in self._trainers]
            if problem := layer.why_not(precision) or next(filter(None, problems), None):
                return problem
            if precision in self._finer() and not self._is_fast(layer, precision):
                return "the target has no kernel for it"
        return None

    def _is_fast(self, layer: Layer, precision: PrecisionName) -> bool:
        library = libraries.choose(layer.library or self._target, layer.device)
        return libraries.is_fast(library, layer.device, precision)

    def _finer(self) -> Sequence[PrecisionName]:
        return FINER[: FINER.index(self._fp8)] if self._fp8 in FINER else FINER

    def _watch(self) -> tuple[dict[str, Record], dict[PrecisionName, dict[str, Record]]]:
        """The records under the recipe asked for, and under each finer one."""
        trials, free = self._trials, self._layers
        finer = [p for p in self._finer() if not all(self._refusal([name], p) for name in free)]
        with ExitStack() as stack, torch.enable_grad():
            usual, *others = watches = [
                stack.enter_context(Watch(trials.model, scaling=p if p in FINER else None))
                for p in (self._fp8, *finer)
            ]
            for index in range(len(trials.batches)):
                self._progress(f"watching, batch {index + 1}/{len(trials.batches)}")
                with trials.running(index) as (loss, _):
                    if loss.requires_grad:
                        loss.backward()
                for watch in watches:
                    watch.step()
        return usual.layers, {p: watch.layers for p, watch in zip(finer, others, strict=True)}

    def _by_layer(self, by_unit: Mapping[str, Any]) -> dict[str, Any]:
        values = {name: by_unit[unit] for unit, names in self._units.items() for name in names}
        return {name: values[name] for name in self._layers if name in values}

    def _applied(self) -> Applied:
        usual = {unit: option.usual for unit, option in self._options.items()}
        return Applied(self._trials.model, self._by_layer(usual), self._target)

    def _estimate(self) -> harm.Harm:
        wanted = {
            u: list(dict.fromkeys([*o.precisions, o.usual])) for u, o in self._options.items()
        }
        with self._applied() as applied:
            harms = harm.estimate(self._trials, applied, self._by_layer(wanted), self._progress)
        for unit, names in self._units.items():
            if not harms.keys() >= {*names}:
                note = "not FP8: no gradient reaches it, so its harm is unknown"
                self._options[unit] = Options(["bf16"], self._options[unit].usual, note)
        return harms

    def _harm_of(self, unit: str, precision: PrecisionName) -> float:
        return sum(self._harm.get(name, {}).get(precision, 0.0) for name in self._units[unit])

    def _fp8_harm(self) -> dict[str, float]:
        usual = {name: option.usual for name, option in self._by_layer(self._options).items()}
        harms = {n: h[usual[n]] for n, h in self._harm.items() if is_fp8(usual[n])}
        total = sum(filter(math.isfinite, harms.values())) or 1.0
        return {name: min(value / total, 1.0) for name, value in harms.items()}

    def _forecast(self, applied: Applied, precisions: Precisions) -> Forecast:
        if (key := tuple(precisions.values())) not in self._forecasts:
            applied.set(self._by_layer(precisions))
            self._trials.warm_up(key)
            total = sum(self._harm_of(unit, p) for unit, p in precisions.items())
            self._forecasts[key] = got = forecast(self._trials, applied.switches, total)
            share = search.in_fp8(precisions, self._flops) * self._trials.census.coverage
            share /= sum(record.flops for record in self._records.values())
            self._progress(f"with {share:.1%} of FLOPs in FP8, expect an error of {got}")
        return self._forecasts[key]

    def _judged(self, applied: Applied, budget: Budget, precisions: Precisions) -> Candidate:
        shares, open_to = self._fp8_harm(), self._by_layer(self._options)
        choices = {
            name: Choice(
                precision=p,
                reason=_reason(p, open_to[name], shares.get(name)),
                kind=self._kinds[name],
            )
            for name, p in self._by_layer(precisions).items()
        }
        objections = [
            f"{unit} is {self._options[unit].note}"
            for unit, p in precisions.items()
            if is_fp8(p) and p not in self._options[unit].precisions
        ]
        plan = Plan(version=2, budget=budget, layers=choices)
        return Candidate(plan, self._forecast(applied, precisions), "".join(objections[:1]))


def _free_layers(model: nn.Module) -> dict[str, Layer]:
    found = layers.find(model)
    if free := {name: layer for name, layer in found.items() if not layer.why_fixed()}:
        return free
    name, layer = next(iter(found.items()))
    raise AuditError(f"no layer's precision can be chosen; for {name!r}, {layer.why_fixed()}")


def _trainers(names: Sequence[str], scaling: str) -> list[export.Trainer]:
    for name in names:
        if name not in export.TRAINERS:
            raise AuditError(f"a trainer is {' or '.join(export.TRAINERS)}, not {name!r}")
        if fp8_with(scaling) not in export.TRAINERS[name].PRECISIONS:
            raise AuditError(f"an export to {name} cannot hold the recipe {scaling!r}")
    return [export.TRAINERS[name] for name in names]


def _reason(precision: PrecisionName, options: Options, share: float | None) -> str:
    barred = options.usual not in options.precisions or not is_fp8(options.usual)
    parts = [options.note] if options.note and (barred or is_fp8(precision)) else []
    if share is not None and not barred:
        verdict = "fits" if precision == options.usual else "does not fit"
        parts.insert(0, f"FP8 {verdict} the budget, at {share:.2%} of all layers' FP8 harm")
    if (recipe := PRECISIONS[precision].recipe) and precision != options.usual:
        parts.append(f"{recipe.scaling} confines its outliers to their blocks")
    elif precision == "fp16":
        parts.append("BF16 is too coarse for the budget")
    elif precision == "fp32" and "fp16" in options.precisions:
        parts.append("16 bits are too coarse for the budget")
    elif precision == "fp32":
        parts.append("BF16 is too coarse for the budget, and FP16 too narrow for its values")
    return "; ".join(parts)

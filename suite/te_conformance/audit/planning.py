"""Chooses a precision for each layer, and says why."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from te_conformance.audit import harm, layers, search
from te_conformance.audit.applying import Applied
from te_conformance.audit.errors import AuditError
from te_conformance.audit.findings import TINY
from te_conformance.audit.forecast import forecast
from te_conformance.audit.layers import Layer
from te_conformance.audit.trials import Loss, Progress, Trials
from te_conformance.audit.watching import Record, Watch
from te_conformance.store.plans import Budget, Choice, Plan, PrecisionName, is_fp8

Scaling = Literal["current", "delayed"]

DEFAULT_BUDGET = Budget()
STEADY = 2.0  # Largest amax ratio between batches at which delayed scaling is chosen.
FP16_MAX = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class Survey:
    """A plan and the measurements behind it."""

    plan: Plan
    layers: dict[str, Record]
    """Observations of the unmodified model."""
    fp8_harm: dict[str, float]
    """Each layer's estimated share of the squared error that FP8 everywhere would cause."""


@dataclass(frozen=True)
class _Options:
    precisions: list[PrecisionName]
    """The precisions below FP32 that this layer may use."""
    note: str = ""


def make_plan(
    model: nn.Module,
    batches: Iterable[Any],
    loss: Loss,
    budget: Budget = DEFAULT_BUDGET,
    *,
    target: str | None = None,
    scaling: Scaling = "current",
    progress: Progress = lambda _: None,
) -> Plan:
    """With `scaling="delayed"`, layers with a stable amax get delayed scaling."""
    return survey(Trials(model, batches, loss, budget), target, scaling, progress).plan


def uniform_plan(
    model: nn.Module, precision: PrecisionName, budget: Budget = DEFAULT_BUDGET
) -> Plan:
    """One precision wherever it can run, and BF16 where a shape rules out FP8."""
    choices = {
        name: Choice(precision="bf16", reason=problem)
        if (problem := is_fp8(precision) and layer.why_not_fp8())
        else Choice(precision=precision, reason="asked for")
        for name, layer in _free_layers(model).items()
    }
    return Plan(version=1, budget=budget, layers=choices)


def survey(trials: Trials, target: str | None, scaling: Scaling, progress: Progress) -> Survey:
    if scaling not in ("current", "delayed"):
        raise AuditError(f"the scaling is 'current' or 'delayed', not {scaling!r}")
    free, records = _free_layers(trials.model), _watch(trials, progress)
    ran = {name: layer for name, layer in free.items() if records[name].calls}
    if not ran:
        raise AuditError("the loss called no layer whose precision can be chosen")
    options = {name: _options(layer, records[name], scaling) for name, layer in ran.items()}
    lowest = {name: option.precisions[-1] for name, option in options.items()}
    with Applied(trials.model, lowest, target) as applied:  # Fails early if unsupported.
        _set(applied, dict.fromkeys(ran, "fp32"))
        wanted = {name: option.precisions for name, option in options.items()}
        harms = harm.estimate(trials, applied.switches, wanted, progress)
        for name in ran.keys() - harms.keys():
            options[name] = _Options(
                ["bf16"], "not FP8: no gradient reaches it, so its harm is unknown"
            )
        harms = {name: harms.get(name, {"bf16": 0.0}) for name in ran}
        flops = {name: record.flops for name, record in records.items()}
        chosen = search.cheapest(
            harms, flops, partial(_spends, trials, applied, harms, flops, progress)
        )

    shares = _shares({name: h for name in ran for p, h in harms[name].items() if is_fp8(p)})
    choices = {
        name: Choice(precision=p, reason=_reason(p, options[name], shares.get(name)))
        for name, p in chosen.items()
    }
    return Survey(Plan(version=1, budget=trials.budget, layers=choices), records, shares)


def _free_layers(model: nn.Module) -> dict[str, Layer]:
    found = layers.find(model)
    if free := {name: layer for name, layer in found.items() if not layer.why_fixed()}:
        return free
    name, layer = next(iter(found.items()))
    raise AuditError(f"no layer's precision can be chosen; for {name!r}, {layer.why_fixed()}")


def _watch(trials: Trials, progress: Progress) -> dict[str, Record]:
    with Watch(trials.model) as watch, torch.enable_grad():
        for index in range(len(trials.batches)):
            progress(f"watching, batch {index + 1}/{len(trials.batches)}")
            with trials.running(index) as (loss, _):
                if loss.requires_grad:
                    loss.backward()
            watch.step()
    return watch.layers


def _options(layer: Layer, record: Record, scaling: Scaling) -> _Options:
    """Rules out precisions that would break the backward pass, which the budget does not cover."""
    amaxes = {op: [r.amax for r in history] for op, history in record.readings.items()}
    # FP16 has no scale. Under this amax, it keeps fewer bits of a value than BF16 does.
    fits_fp16 = all(TINY * 2**8 <= a <= FP16_MAX or not a for v in amaxes.values() for a in v)
    wide: list[PrecisionName] = ["fp16", "bf16"] if fits_fp16 else ["bf16"]
    backward = {f.kind: str(f) for f in record.findings if f.operand.endswith("gradient")}
    if problem := layer.why_not_fp8() or backward.get("outliers") or backward.get("not finite"):
        return _Options(wide, f"not FP8: {problem}")
    if scaling == "current":
        return _Options([*wide, "fp8_current"])
    moving = [f"the {op}'s amax varies" for op, v in amaxes.items() if max(v) > STEADY * min(v)]
    if problem := backward.get("tiny gradient") or next(iter(moving), None):
        return _Options([*wide, "fp8_current"], f"not delayed scaling: {problem}")
    return _Options([*wide, "fp8_delayed"])


def _set(applied: Applied, precisions: search.Precisions) -> None:
    for name, precision in precisions.items():
        applied.switches[name].precision = precision


def _spends(
    trials: Trials,
    applied: Applied,
    harms: harm.Harm,
    flops: dict[str, int],
    progress: Progress,
    precisions: search.Precisions,
) -> float:
    _set(applied, precisions)
    if "fp8_delayed" in precisions.values():
        trials.warm_up()
    total = sum(harms[name].get(p, 0.0) for name, p in precisions.items())
    got = forecast(trials, applied.switches, total)
    share = sum(flops[name] for name, p in precisions.items() if is_fp8(p)) / sum(flops.values())
    progress(f"with {share:.1%} of FLOPs in FP8, expect an error of {got}")
    return got.at_most / trials.budget.limit


def _shares(harms: dict[str, float]) -> dict[str, float]:
    total = sum(filter(math.isfinite, harms.values())) or 1.0
    return {name: min(value / total, 1.0) for name, value in harms.items()}


def _reason(precision: PrecisionName, options: _Options, share: float | None) -> str:
    parts = [options.note] if options.note and (share is None or is_fp8(precision)) else []
    if share is not None:
        verdict = "fits" if is_fp8(precision) else "does not fit"
        parts.insert(0, f"FP8 {verdict} the budget, at {share:.2%} of all layers' FP8 harm")
    if precision == "fp16":
        parts.append("BF16 is too coarse for the budget")
    elif precision == "fp32" and "fp16" in options.precisions:
        parts.append("16 bits are too coarse for the budget")
    elif precision == "fp32":
        parts.append("BF16 is too coarse for the budget, and FP16 too narrow for its values")
    return "; ".join(parts)

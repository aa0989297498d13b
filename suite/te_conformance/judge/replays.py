"""Limits for what two healthy stacks compute from the same checkpoint and inputs."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Measure
from te_conformance.judge.modules import drift_of, judge_module
from te_conformance.judge.roundings import rounding, within
from te_conformance.judge.statistically import FP32_NOISE, SIGMAS, standard_error
from te_conformance.judge.updates import FP32_ROUNDING, ROUNDINGS_IN_A_STEP
from te_conformance.spec import ModuleSpec, Precision

# FP8 noise moves an amax by a tenth or so. A missed update leaves a gradient's twice too large.
AMAX_FACTOR = 1.5
# Two results that are further apart, as deep in an NVFP4 layer, owe several percent of their norms
# to noise. Their gains against the exact result are then the sounder test.
CLOSE = 0.25


def distance(got: Tensor, recorded: Tensor) -> float:
    return ((got.double() - recorded.double()).norm() / recorded.double().norm()).item()


def judge_result(
    spec: ModuleSpec,
    precision: Precision,
    name: str,
    got: Mapping[str, Tensor],
    recorded: Mapping[str, Tensor],
    exact: Tensor,
) -> list[Measure]:
    """Compares an output or a gradient. Each stack's result is the reference for the other's."""
    if got[name].shape != recorded[name].shape or not exact.any():
        return [equal(name, got[name], recorded[name], "shapes and zeros are not rounded")]
    new, old = (
        judge_module(spec, precision, one, {name: exact}, _doubles(other))
        for one, other in ((got, recorded), (recorded, got))
    )
    # The key bias's gradient is zero but for rounding, so its size is the backend's own.
    has_a_size = distance(recorded[name], exact) < 1
    by_norm = has_a_size and distance(got[name], recorded[name]) < CLOSE
    return [
        *([_judge_size(spec, precision, name, got[name], recorded[name])] if by_norm else []),
        *new,
        *(replace(measure, subject=f"{measure.subject} of the recorded one") for measure in old),
    ]


def judge_scaling(name: str, got: Tensor, recorded: Tensor) -> Measure:
    """Compares a delayed scale, or the newest amax."""
    ratio = 1.0 if got == recorded else (got / recorded).item()
    why = "rounding moves an operand's largest value by far less"
    subject = f"{name} over the recorded one"
    return Measure(subject, ratio, why, low=1 / AMAX_FACTOR, high=AMAX_FACTOR, best=1)


def judge_update(name: str, got: Tensor, recorded: Tensor, steps: int) -> Measure:
    """Compares a parameter or optimizer state after `steps` steps with the recorded gradients."""
    info, values = torch.finfo(recorded.dtype), recorded.double()
    room = 2 * steps * ROUNDINGS_IN_A_STEP * FP32_ROUNDING * values.abs().max()
    room = room + info.eps * values.abs().clamp(min=info.smallest_normal)
    why = "both stacks step in FP32 with the same gradients, and round once to store the result"
    return within(name, got, values, room, why)


def _judge_size(
    spec: ModuleSpec, precision: Precision, name: str, got: Tensor, recorded: Tensor
) -> Measure:
    """The tolerance comes from the measured difference between the two, not from FP8's error."""
    one_rounding = rounding(got.dtype)
    got, recorded = (t.double().reshape(-1, t.shape[-1]) for t in (got, recorded))
    gain = (got.norm() / recorded.norm()).item()
    levelled = got / gain
    terms = (levelled - recorded) * (levelled + recorded) / 2
    spread = standard_error(terms) / math.sqrt(2) / recorded.square().sum()
    slack = drift_of(spec, precision) + max(one_rounding / 2, FP32_NOISE) + SIGMAS * spread.item()
    if precision.recipe and not precision.recipe.blocks:
        # Under another scale, all equal 16-bit values cross a tie together. In E4M3 that moves the
        # mean by up to a quarter of the noise that it adds, and by one 16-bit rounding at most.
        slack += min(distance(levelled, recorded) / 4, one_rounding)
    why = "rounding that differs between two stacks averages out; a wrong scale does not"
    return Measure(f"{name}, norm over the recorded one", gain, why, 1 - slack, 1 + slack, best=1)


def _doubles(results: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.double() for name, tensor in results.items()}

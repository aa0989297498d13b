"""Compares what a rank computed with its part of the one-rank run."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from te_conformance.judge.measure import Measure
from te_conformance.judge.sums import ACCUMULATOR_NOISE

# The two runs together round a result up to 8 times: partial products, their sum, a bias or a
# residual, a norm's backward pass and the sum over ranks. This allows for twice as many.
ROUNDINGS = 16


def judge_shard(
    name: str, got: Tensor, wanted: Tensor, dtype: torch.dtype, fp8_error: float = 0.0
) -> Measure:
    """Without an `fp8_error`, both runs must have made the same casts."""
    if got.shape != wanted.shape:
        raise AssertionError(f"{name} has shape {list(got.shape)}, not {list(wanted.shape)}")
    got, wanted = got.cpu().double(), wanted.cpu().double()
    distance = (got - wanted).norm().item() / (wanted.norm().item() or 1)
    limit = math.sqrt(ROUNDINGS / 3) * torch.finfo(dtype).eps / 2 + ACCUMULATOR_NOISE
    why = "the casts are the same, and only the order and the rounding of sums differ"
    if fp8_error:
        why = "two runs with independent roundings are 1.4 times their error apart"
    subject = f"{name}, distance from the one-rank run"
    return Measure(subject, distance, why, high=limit + 2 * fp8_error)


def fp8_error(exact: Mapping[str, Tensor], ideal: Mapping[str, Tensor]) -> float:
    """The largest relative error that the precision leaves in any result."""
    return max(((ideal[name] - t).norm() / t.norm()).item() for name, t in exact.items())


def with_first_miss_named(in_order_of_computation: Iterable[Measure]) -> list[Measure]:
    """Names the first failed measure, because later failures may follow from it."""
    measures = list(in_order_of_computation)
    for index, measure in enumerate(measures):
        if not measure.passed:
            where = filter(None, ["the first tensor that differs", measure.where])
            measures[index] = replace(measure, where="; ".join(where))
            break
    return measures

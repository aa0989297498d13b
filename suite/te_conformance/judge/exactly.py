"""Bitwise comparisons."""

from collections.abc import Mapping

import torch
from torch import Tensor

from te_conformance.judge.comparisons import Comparison, explained
from te_conformance.judge.measure import Measure


def equal(name: str, got: Tensor, wanted: Tensor, why: str, given: Tensor | None = None) -> Measure:
    """Any NaN equals any NaN and -0 equals 0; otherwise every bit counts."""
    return explained(same_bits(name, got, wanted, why, given), Comparison("elements", got, wanted))


def same_bits(
    name: str, got: Tensor, wanted: Tensor, why: str, given: Tensor | None = None
) -> Measure:
    """Like `equal`, for two runs of the target, of which either may be the wrong one."""
    if got.shape != wanted.shape:
        where = f"shape {list(got.shape)} should be {list(wanted.shape)}"
        count = max(got.numel(), wanted.numel())
        return Measure(f"{name}, differing elements", count, why, high=0, where=where)
    got, wanted = got.detach().cpu().double(), wanted.detach().cpu().double()
    differs = (got != wanted) & ~(got.isnan() & wanted.isnan())
    where = ""
    if differs.any():
        first = tuple(differs.nonzero()[0].tolist())
        where = f"first at {list(first)}: {got[first].item()!r} should be {wanted[first].item()!r}"
        if given is not None:
            where += f", from {given[first].item()!r}"
    return Measure(f"{name}, differing elements", int(differs.sum()), why, high=0, where=where)


def all_equal(got: Mapping[str, Tensor], wanted: Mapping[str, Tensor], why: str) -> list[Measure]:
    absent = torch.empty(0, 0)
    return [
        same_bits(name, got.get(name, absent), wanted.get(name, absent), why)
        for name in {**wanted, **got}
    ]

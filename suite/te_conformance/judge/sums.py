"""Compares two sums of the same terms, added in any order and dtype."""

from collections.abc import Sequence

import torch
from torch import Tensor

from te_conformance.judge.measure import Measure

# Kernels that add in FP32 differ in their order, and Hopper's FP8 GEMMs keep about 14 bits.
ACCUMULATOR_NOISE = 2.0**-10


def sum_limit(terms: int, dtype: torch.dtype) -> float:
    return (1 + terms) * torch.finfo(dtype).eps / 2 + ACCUMULATOR_NOISE


def judge_sum(
    name: str, got: Sequence[Tensor], wanted: Sequence[Tensor], dtype: torch.dtype
) -> Measure:
    """`dtype` is the narrowest in which a term or a partial sum may be kept."""
    got, wanted = ([term.cpu().double() for term in terms] for terms in (got, wanted))
    distance = (torch.stack(got).sum(0) - torch.stack(wanted).sum(0)).norm().item()
    size = sum(term.norm().item() for term in wanted)
    limit = sum_limit(len(wanted), dtype)
    why = "each term, and each addition, may be rounded once"
    return Measure(f"{name}, distance from the plain run", distance / (size or 1), why, high=limit)

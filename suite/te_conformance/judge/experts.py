"""Limits on a router, and on the sums that bring tokens back from their experts."""

import torch
from torch import Tensor

from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Measure
from te_conformance.judge.roundings import rounding, within
from te_conformance.judge.statistically import FP32_NOISE

# Up to TE 2.12 a router keeps every intermediate value in the type of its logits.
ROUTER_ROUNDINGS = 8
# The auxiliary loss adds a few hundred partial sums in FP32, with atomics in any order.
ATOMIC_NOISE = 256 * rounding(torch.float32)


def router_noise(dtype: torch.dtype) -> float:
    return ROUTER_ROUNDINGS * rounding(dtype) + FP32_NOISE


def judge_choice(
    got: Tensor, wanted: Tensor, lead: Tensor, topk: int, dtype: torch.dtype
) -> list[Measure]:
    """`lead` is the margin of each token's top-k choice. Near-ties may go either way."""
    clear, counts = lead > router_noise(dtype), got.sum(-1)
    return [
        equal("experts of a token", counts, torch.full_like(counts, topk), "also in a tie"),
        equal("routing map", got[clear], wanted[clear], "rounding cannot change a clear choice"),
    ]


def judge_scores(
    name: str, got: Tensor, exact: Tensor, size: Tensor, dtype: torch.dtype
) -> Measure:
    """`size` is an upper bound on the magnitude of each token's terms."""
    why = f"up to {ROUTER_ROUNDINGS} roundings to the type of the logits, of a token's largest term"
    return within(name, got, exact, router_noise(dtype) * size, why)


def judge_auxiliary(name: str, got: Tensor, exact: Tensor) -> Measure:
    why = "positive terms are added in FP32, and the result is rounded once"
    return within(name, got, exact, (rounding(got.dtype) + ATOMIC_NOISE) * exact.abs(), why)


def judge_merged(
    name: str, got: Tensor, exact: Tensor, size: Tensor, dtype: torch.dtype, roundings: int
) -> Measure:
    """Allows `roundings` roundings to `dtype` of `size`, the sum of the terms' magnitudes."""
    room = rounding(got.dtype) * exact.abs() + (roundings * rounding(dtype) + FP32_NOISE) * size
    subnormal = (roundings + 1) * rounding(dtype) * torch.finfo(dtype).tiny * (size > 0)
    why = f"a sum in FP32, with {roundings} roundings on the way and one at the end"
    return within(name, got, exact, room + subnormal, why)

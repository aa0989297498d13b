"""Bounds on each element of a table of angles, and of a rotated tensor."""

import math

import torch
from torch import Tensor

from te_conformance.judge.comparisons import Comparison, explained
from te_conformance.judge.measure import Measure
from te_conformance.reference import rope
from te_conformance.spec.attention import Table

_FP32_ROUNDING = 2.0**-24


def judge_table(got: Tensor, table: Table) -> Measure:
    exact = rope.by_channel(rope.angles(table), table.interleaved)[:, None, None]
    # The exponent's two roundings grow by ln(base). CUDA's pow errs by 8, and all else by under 8.
    roundings = 2 * math.log(table.rotary_base) + 16
    why = "the table is computed in FP32; in 16 bits, distant positions get the same angle"
    return _bounded("angles", got, exact, exact * roundings * _FP32_ROUNDING, why)


def judge_rotated(name: str, got: Tensor, x: Tensor, by: Tensor, interleaved: bool) -> Measure:
    """`got` should be `x`, which is [token, head, channel], turned by these angles."""
    limits, pairs, x = torch.finfo(x.dtype), by.shape[-1], x.double()
    bound = torch.zeros_like(x)
    radius = rope.by_channel(rope.as_complex(x, pairs, interleaved).abs(), interleaved)
    # The sine, each product and the sum may be rounded; CUDA's sine errs by 4 roundings of FP32.
    relative = 4 * limits.eps / 2 + 4 * _FP32_ROUNDING
    bound[..., : 2 * pairs] = relative * (radius + limits.smallest_normal)
    why = "a pair of channels errs by a few roundings of its length, and other channels not at all"
    return _bounded(name, got, rope.rotate(x, by, interleaved), bound, why)


def _bounded(name: str, got: Tensor, exact: Tensor, bound: Tensor, why: str) -> Measure:
    if got.shape != exact.shape:
        raise AssertionError(f"{name} has shape {list(got.shape)}, not {list(exact.shape)}")
    got = got.detach().cpu().double()
    shares = ((got - exact).abs_() / bound).masked_fill_(got == exact, 0)
    worst = tuple(map(int, torch.unravel_index(shares.argmax(), shares.shape)))  # NaN comes first.
    where = f"at {list(worst)}: {got[worst].item():.8g} should be {exact[worst].item():.8g}"
    subject = f"{name}, error over its bound"
    measure = Measure(subject, shares[worst].item(), why, high=1, where=where)
    return explained(measure, Comparison("elements", got, exact, bound))

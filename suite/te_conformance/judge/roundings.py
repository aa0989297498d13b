"""Element-wise tolerances, for results with a known number of roundings."""

import math

import torch
from torch import Tensor

from te_conformance.judge.comparisons import Comparison, explained
from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Measure


def rounding(dtype: torch.dtype) -> float:
    """The largest relative error of one rounding."""
    return torch.finfo(dtype).eps / 2


def within(name: str, got: Tensor, exact: Tensor, room: Tensor, why: str) -> Measure:
    """`room` is the error allowed in each element. With none, only the exact value passes."""
    if got.shape != exact.shape or not got.numel():
        return equal(name, got, exact, why)
    error = (got.double() - exact).abs()
    used = (error / room).where(error != 0, 0).nan_to_num(math.inf, math.inf)
    at = tuple(int(i) for i in torch.unravel_index(used.argmax(), used.shape or (1,)))[: got.dim()]
    where = f"at {list(at)}: {got[at].item():.7g} should be {exact[at].item():.7g}"
    measure = Measure(f"{name}, error over its limit", used[at].item(), why, high=1, where=where)
    return explained(measure, Comparison("elements", got, exact, room))

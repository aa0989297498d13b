"""Statistical comparison of results that pass through several roundings.

A last-bit difference upstream flips roundings downstream, so a correct result cannot be compared
with the ideal one element by element. Instead, its error must have the same magnitude (error
ratio), no extra bias (gain) and the same spread over the tensor (local error ratio).
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from te_conformance.judge.comparisons import Comparison, explained
from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Measure

# A run makes thousands of comparisons, and a fleet thousands of runs.
SIGMAS = 6.0
# FP8 noise is the same in every implementation, but for the 16-bit roundings that fusing removes.
FP8_RATIO_SLACK = 0.05
# Without FP8, implementations differ in how often they round. The ideal one rounds at every step,
# and an activation written as separate 16-bit operations reaches 1.5 times its error.
UNQUANTIZED_RATIO = 3.0
# FP32 kernels vary in summation order and use approximate square roots: allow 32 roundings.
FP32_NOISE = 2.0**-19
# Rounding can flip the sign of a ReLU input near zero, which changes one row of the gradients by
# 10% or more. That is a legitimate local error, and without FP8 it is too rare to estimate from the
# ideal result.
KINK_NOISE = 0.05
# A zeroed or misplaced region is 9 or more times the FP8 noise; a healthy one stays under 4.
REGION_RATIO = 5.0
TILE = 16
SAME_CASTS = 0.5


def judge_tensor(
    name: str,
    got: Tensor,
    exact: Tensor,
    ideal: Tensor,
    quantized: bool = False,
    drift: float = 0.0,
    kinked: bool = False,
    split_k: float = 0.0,
) -> list[Measure]:
    """`drift` is the bias that hardware may add, and `split_k` the noise that cuBLAS may add.

    `kinked` marks a gradient that passed a ReLU.
    """
    if got.shape != exact.shape:
        raise AssertionError(f"{name} has shape {list(got.shape)}, not {list(exact.shape)}")
    if not exact.any():
        return [equal(name, got, exact, "the exact result is all zeros")]
    eps = torch.finfo(got.dtype).eps
    floor = KINK_NOISE if kinked and not quantized else FP32_NOISE
    floor += split_k / 2  # Already an upper bound, and the ratio's limit triples it.
    got, exact, ideal = (t.cpu().double().reshape(-1, t.shape[-1]) for t in (got, exact, ideal))
    error, noise = got - exact, ideal - exact
    variance = noise.square() + floor**2 * exact.square().mean()
    ratio = (error.square().sum() / variance.sum()).sqrt().item()

    if noise.norm() > exact.norm():
        why = "the exact result is about zero, so only backend-dependent rounding noise remains"
        return [Measure(f"{name}, error ratio", ratio, why, high=3 * UNQUANTIZED_RATIO)]

    scatter = math.exp(SIGMAS * standard_error(variance - variance.mean()) / variance.sum() / 2)
    if quantized and noise.norm() > 2 * max(eps, drift) * exact.norm():
        high = scatter * (1 + FP8_RATIO_SLACK)
        why = (
            "the error should be that of ideal FP8; less means that FP8 or its format was not used"
        )
        size = Measure(f"{name}, error ratio", ratio, why, low=1 / high, high=high, best=1)
    else:
        why = "the error should be no more than that of rounding at every step"
        size = Measure(f"{name}, error ratio", ratio, why, high=scatter * UNQUANTIZED_RATIO)

    overlap = (ideal * exact).sum().item()
    spread = _gain_error(noise, exact) / overlap + floor / math.sqrt(exact.numel())
    # The rounding of a constant, such as 1 + gamma, does not average out.
    slack = drift + max(eps / 4, FP32_NOISE) + SIGMAS * spread
    gain = Measure(
        f"{name}, gain",
        (got * exact).sum().item() / overlap,
        why=f"rounding averages out over {exact.numel()} elements; a wrong scale does not",
        low=1 - slack,
        high=1 + slack,
        best=1,
    )
    explained(size, Comparison("distance", got, exact, variance.sum().rsqrt()))
    explained(gain, Comparison("gain", got, ideal, exact / overlap))
    return [size, gain] if kinked else [size, gain, _worst_region(name, error.square(), variance)]


def judge_same_casts(name: str, got: Tensor, exact: Tensor, ideal: Tensor) -> Measure:
    """For one GEMM on given operands, where no rounding upstream can flip a cast."""
    distance = ((got.double() - ideal).norm() / (ideal - exact).norm()).item()
    why = "16-bit roundings are a tenth of FP8's error, and casts with other scales 1.4 times it"
    subject = f"{name}, distance from the ideal over FP8's error"
    return Measure(subject, distance, why, high=SAME_CASTS)


def judge_amax(name: str, got: float, exact: Tensor, ideal: Tensor, dtype: torch.dtype) -> Measure:
    """Noise cannot move a tensor's largest magnitude by more than its largest error."""
    amax = exact.abs().max().item()
    # The largest error of one draw of the noise is well within twice that of another.
    slack = 2 * (ideal - exact).abs().max().item() / amax + torch.finfo(dtype).eps / 2
    why = "twice the largest error that ideal FP8 leaves in this operand, and one rounding"
    return Measure(f"{name}, amax over exact", got / amax, why, 1 - slack, 1 + slack, best=1)


def standard_error(terms: Tensor) -> float:
    """The standard error of the difference between two such sums (actual and ideal).

    The terms have zero mean, and may be correlated within a row or a column.
    """
    alone = terms.square().sum().item()
    together = (terms.sum(0).square().sum() + terms.sum(1).square().sum()).item() - alone
    return math.sqrt(2 * (alone if len(terms) == 1 else max(alone, together)))


def _gain_error(noise: Tensor, exact: Tensor) -> float:
    bias = (noise * exact).sum() / exact.square().sum()
    return standard_error((noise - bias * exact) * exact)


def _worst_region(name: str, squared_error: Tensor, variance: Tensor) -> Measure:
    """The worst tile, row or column: a norm over the whole tensor would hide local corruption."""
    candidates = []
    for height, width in _region_shapes(*variance.shape):
        got, expected = (
            F.avg_pool2d(t[None], (height, width), ceil_mode=True)[0]
            for t in (squared_error, variance)
        )
        ratios = (got / expected.clamp(min=variance.mean())).sqrt().nan_to_num(math.inf, math.inf)
        row, column = divmod(int(ratios.argmax()), ratios.shape[1])
        where = f"the {height}x{width} elements from row {row * height}, column {column * width}"
        candidates.append((ratios[row, column].item(), where))
    ratio, where = max(candidates)
    why = "rounding errors spread over the whole tensor; corruption stays in one place"
    return Measure(f"{name}, local error ratio", ratio, why, high=REGION_RATIO, where=where)


def _region_shapes(rows: int, columns: int) -> Iterator[tuple[int, int]]:
    yield min(rows, TILE), min(columns, TILE)
    if rows > 1:
        yield 1, columns
        yield rows, 1

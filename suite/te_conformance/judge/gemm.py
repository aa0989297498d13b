"""One FP8 GEMM, element by element, against the exact product of the same FP8 operands.

The limits follow from the weakest accumulator that FP8 tensor cores have, and hold on every
device. They assume that one operand has random signs.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from te_conformance.judge.comparisons import Comparison, explained
from te_conformance.judge.measure import Measure
from te_conformance.reference.accumulator import ADA

# Each of the L products in an accumulation chain loses up to one accumulator ULP, with that
# product's sign, so the total grows as sqrt(L) ULPs. On Gaussian operands with K up to 16384, the
# accumulator model loses, in units of sqrt(L) ULPs:
SHRINKAGE = 0.15  # 0.05 as a bias toward zero,
TYPICAL = 0.5  # 0.2 on average,
WORST = 8.0  # and under 3 in the worst element; two six-sigma tails together would give 7.5.

# With a long K and too few output tiles to fill the SMs, cuBLAS uses split-K. Neither TE nor
# PyTorch stops it from reducing in the output dtype. Each split covers at least 128 of K.
SPLIT_FROM_K, MOST_PARTS, TILES_THAT_FILL_A_GPU = 2048, 64, 256


def split_k_noise(m: int, n: int, k: int, dtype: torch.dtype) -> float:
    """The most that split-K adds to the RMS error, as a share of the result's RMS."""
    tiles = math.ceil(m / 128) * math.ceil(n / 128)
    parts = min(MOST_PARTS, k // 128, math.ceil(TILES_THAT_FILL_A_GPU / tiles))
    if k < SPLIT_FROM_K or parts == 1:
        return 0.0
    # The sum after i of P parts has i/P of the result's variance, and the parts together have all
    # of it. Each of them is rounded, uniformly within half an eps.
    return math.sqrt((parts + 1) / 2 + 1) * torch.finfo(dtype).eps / 2 / math.sqrt(3)


def shrinkage(k: int, fast: bool) -> float:
    """The largest relative bias toward zero that a healthy accumulator may cause."""
    return SHRINKAGE * _steps(k, fast)


def _steps(k: int, fast: bool) -> float:
    return math.sqrt(max(ADA.chain(k, fast), 128)) * 2.0**-ADA.fraction_bits


@dataclass(frozen=True)
class Product:
    """`a @ b.T` in float64, or its elements at the sampled `rows` and `columns`."""

    exact: Tensor
    running_sum: Tensor
    """The typical magnitude of each element's partial sums."""
    k: int
    shape: tuple[int, int]
    """The shape of the unsampled product."""
    rows: Tensor
    columns: Tensor

    @classmethod
    def of(cls, a: Tensor, b: Tensor) -> "Product":
        """The float64 operands hold dequantized FP8 values."""
        exact, shape = a @ b.T, (len(a), len(b))
        running_sum = torch.maximum((a.square() @ b.square().T).sqrt(), exact.abs() / 2)
        return cls(exact, running_sum, a.shape[1], shape, *map(torch.arange, shape))

    def sample_of(self, result: Tensor) -> Tensor:
        return result.cpu().reshape(self.shape)[self.rows][:, self.columns]


def judge_gemm(
    name: str,
    got: Tensor,
    product: Product,
    fast: bool,
    bias: Tensor | None = None,
    gaussian: bool = True,
) -> list[Measure]:
    """`got` should be the product plus the bias.

    The limits on averages hold for Gaussian operands only: beside a few saturated values, a healthy
    accumulator loses the small products whole.
    """
    k, exact, running_sum, info = (
        product.k,
        product.exact,
        product.running_sum,
        torch.finfo(got.dtype),
    )
    wanted = exact if bias is None else exact + bias[product.columns].double()
    error = product.sample_of(got).double() - wanted

    # Half an eps for each of two roundings: the bias may be added after the first.
    rounding = info.eps / 2 * (exact.abs() + wanted.abs()) + info.eps * info.smallest_normal
    split = split_k_noise(*product.shape, k, got.dtype)
    allowed = rounding + WORST * (_steps(k, fast) + split) * running_sum
    share = (error.abs() / allowed).nan_to_num(math.inf, math.inf)
    row, column = divmod(int(share.argmax()), share.shape[1])
    causes = f"rounding to {got.dtype} and {'fast' if fast else 'promoted'} accumulation over K={k}"
    worst = Measure(
        f"{name}, worst error as a share of its bound",
        share[row, column].item(),
        high=1,
        why=f"given the FP8 operands, only {causes} remain",
        where=f"row {product.rows[row]}, column {product.columns[column]}: "
        f"{(wanted + error)[row, column]:.6g} should be "
        f"{wanted[row, column]:.6g} ± {allowed[row, column]:.2g}; "
        f"{int((share > 1).sum())} of {share.numel()} elements are out of bounds",
    )
    sample = product.rows, product.columns, product.shape[1]
    explained(worst, Comparison("elements", got, wanted, allowed, sample))
    energy = exact.square().sum()
    if energy == 0 or not gaussian:
        return [worst]

    typical = rounding.norm() / 2 + (TYPICAL * _steps(k, fast) + split) * running_sum.norm()
    noise = Measure(
        f"{name}, relative error",
        (error.norm() / energy.sqrt()).item(),
        high=(typical / energy.sqrt()).item(),
        why=f"the only expected errors are {causes}",
    )
    # Roundings are independent and within ±rounding, so their weighted mean has this spread.
    scatter = torch.hypot(rounding / math.sqrt(3), 2 * split * running_sum)
    spread = ((scatter * exact).norm() / energy).item()
    drift = shrinkage(k, fast)
    slack = drift + 6 * spread
    gain = Measure(
        f"{name}, gain",
        1 + ((error * exact).sum() / energy).item(),
        low=1 - slack,
        high=1 + slack,
        best=1,
        why=f"rounding averages out, and accumulation over K={k} loses under {drift:.2%}; "
        "a wrong scale does neither",
    )
    return [
        worst,
        explained(noise, Comparison("distance", got, wanted, 1 / energy.sqrt(), sample)),
        explained(gain, Comparison("gain", got, wanted, exact / energy, sample)),
    ]

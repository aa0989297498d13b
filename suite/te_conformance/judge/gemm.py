"""One FP8 GEMM, element by element, against the exact product of the same FP8 operands.

The limits follow from the weakest accumulator that FP8 tensor cores have, and hold on every
device. They assume that one operand has random signs.
"""

import math

import torch
from torch import Tensor

from te_conformance.judge.measure import Measure
from te_conformance.reference.accumulator import ADA

# Each of the L products of a chain loses up to one step of the accumulator's grid, with the sign
# of that product, so the losses add up as sqrt(L) steps. On Gaussian operands with K up to 16384
# the accumulator model loses, in units of sqrt(L) steps:
SHRINKAGE = 0.15  # 0.05 as a bias toward zero,
TYPICAL = 0.5  # 0.2 on average,
WORST = 8.0  # and under 3 in the worst element; two six-sigma tails together would give 7.5.


def shrinkage(k: int, fast: bool) -> float:
    """The gain that a healthy accumulator may lose."""
    return SHRINKAGE * _steps(k, fast)


def _steps(k: int, fast: bool) -> float:
    return math.sqrt(max(ADA.chain(k, fast), 128)) * 2.0**-ADA.fraction_bits


def judge_gemm(
    name: str,
    got: Tensor,
    a: Tensor,
    b: Tensor,
    fast: bool,
    bias: Tensor | None = None,
    gaussian: bool = True,
) -> list[Measure]:
    """`got` should be `a @ b.T + bias`, for float64 operands that hold dequantized FP8 values.

    The limits on averages hold for Gaussian operands only: beside a few saturated values, a healthy
    accumulator loses the small products whole.
    """
    k, info = a.shape[1], torch.finfo(got.dtype)
    product = a @ b.T
    wanted = product if bias is None else product + bias.double()
    error = got.cpu().double().reshape(wanted.shape) - wanted

    # Half an eps for each of two roundings: the bias may be added after the first.
    rounding = info.eps / 2 * (product.abs() + wanted.abs()) + info.eps * info.smallest_normal
    running_sum = torch.maximum((a.square() @ b.square().T).sqrt(), product.abs() / 2)
    allowed = rounding + WORST * _steps(k, fast) * running_sum
    share = (error.abs() / allowed).nan_to_num(math.inf, math.inf)
    row, column = divmod(int(share.argmax()), share.shape[1])
    causes = f"rounding to {got.dtype} and {'fast' if fast else 'promoted'} accumulation over K={k}"
    worst = Measure(
        f"{name}, worst error as a share of its bound",
        share[row, column].item(),
        high=1,
        why=f"given the FP8 operands, only {causes} remain",
        where=f"row {row}, column {column}: {(wanted + error)[row, column]:.6g} should be "
        f"{wanted[row, column]:.6g} ± {allowed[row, column]:.2g}; "
        f"{int((share > 1).sum())} of {share.numel()} elements are out of bounds",
    )
    energy = product.square().sum()
    if energy == 0 or not gaussian:
        return [worst]

    typical = rounding.norm() / 2 + TYPICAL * _steps(k, fast) * running_sum.norm()
    noise = Measure(
        f"{name}, relative error",
        (error.norm() / energy.sqrt()).item(),
        high=(typical / energy.sqrt()).item(),
        why=f"a healthy result is only as far from the ideal one as {causes} put it",
    )
    # Roundings are independent and within ±rounding, so their weighted mean has this spread.
    spread = ((rounding * product).norm() / energy).item() / math.sqrt(3)
    drift = shrinkage(k, fast)
    slack = drift + 6 * spread
    gain = Measure(
        f"{name}, gain",
        1 + ((error * product).sum() / energy).item(),
        low=1 - slack,
        high=1 + slack,
        best=1,
        why=f"rounding averages out, and accumulation over K={k} loses under {drift:.2%}; "
        "a wrong scale does neither",
    )
    return [worst, noise, gain]

"""GEMMs whose results are known in advance, in each mode of the tensor cores."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from te_conformance.spec import Format, Linear, Precision, Recipe
from te_conformance.targets.base import Gemms

# On a GPU, 1024 tiles fill every SM, and a long K keeps verification relatively cheap.
SHAPES = {"cuda": (4096, 32768), "cpu": (256, 2048)}


class Numbers(NamedTuple):
    """Integers of random sign, times a power of two that a row shares. The ranges are half-open."""

    significands: tuple[int, int]
    exponents: tuple[int, int] = (-5, -4)
    format: Format | None = None


@dataclass(frozen=True)
class Mode:
    name: str
    pairs: tuple[tuple[Numbers, Numbers], ...]
    dtype: torch.dtype = torch.float32
    fast: bool = False
    recipe: Recipe | None = None


# Sums of products of random sign stay ten standard deviations inside the accumulator, so they are
# exact in any order. FP8's has 14 bits, for 128 terms or, if fast, for all of K. FP32's has 24.
_E4M3, _E5M2 = Numbers((8, 16), (-9, 5), "E4M3"), Numbers((4, 8), (-16, 13), "E5M2")
_SMALL = Numbers((1, 5))
_8_BITS, _11_BITS = Numbers((128, 256)), Numbers((1024, 2048))

_FEW_E4M3, _FEW_E5M2 = (numbers._replace(significands=(1, 5)) for numbers in (_E4M3, _E5M2))
_LEVEL_E4M3, _LEVEL_E5M2 = (numbers._replace(exponents=(-5, -4)) for numbers in (_E4M3, _E5M2))

FP8 = Mode("FP8", ((_E4M3, _E4M3),) * 2 + ((_E5M2, _E4M3),) * 2)
IN_FP8 = [
    FP8,
    Mode("FP8, fast accumulation", ((_FEW_E4M3, _FEW_E4M3), (_FEW_E5M2, _FEW_E4M3)), fast=True),
    Mode("FP8 to BF16", ((_LEVEL_E4M3, _LEVEL_E4M3), (_LEVEL_E5M2, _LEVEL_E4M3)), torch.bfloat16),
]


def mode_of(precision: Precision) -> Mode:
    if recipe := precision.recipe:
        # With the largest in every block, any scale that a recipe chooses casts these exactly.
        numbers = Numbers((1, 4) if recipe.bits == 4 else (8, 15))
        return Mode(recipe.scaling, ((numbers, numbers),) * 2, precision.dtype, recipe=recipe)
    # Only one operand can use every mantissa bit, so they take turns.
    wide = _8_BITS if precision.dtype == torch.bfloat16 else _11_BITS
    name = "TF32" if precision.dtype == torch.float32 else precision.dtype_name.upper()
    return Mode(name, ((wide, _SMALL), (_SMALL, wide)), precision.dtype)


class KnownProduct:
    def __init__(self, target: Gemms, mode: Mode, index: int, seed: int) -> None:
        self.target, self.mode, self.pair, self.seed = target, mode, mode.pairs[index], seed
        first, second = (numbers.format for numbers in self.pair)
        formats = (first, second) if first and second else None
        self.name = f"{first} x {second}{mode.name.removeprefix('FP8')}" if formats else mode.name
        a, b = self.operands()
        with _tf32(False):  # Away from the tensor cores. In place, to leave no copy in free memory.
            self.answer = (a @ b.T).add_(0.0).to(mode.dtype)
        a, b = a.to(mode.dtype), b.to(mode.dtype)
        self._gemm = self._in_blocks(a, b) if mode.recipe else target.gemm(a, b, formats, mode.fast)
        self.is_exact = True

    def __call__(self) -> Tensor:
        with _tf32(True):
            return self._gemm()

    def operands(self) -> tuple[Tensor, Tensor]:
        device = self.target.device
        side, depth = SHAPES[device.type]
        generator = torch.Generator(device).manual_seed(self.seed)

        def integers(bounds: tuple[int, int], *shape: int) -> Tensor:
            return torch.empty(shape, device=device).random_(*bounds, generator=generator)

        def draw(numbers: Numbers) -> Tensor:
            magnitudes = integers(numbers.significands, side, depth)
            if self.mode.recipe:
                magnitudes[:, ::16] = numbers.significands[1] - 1
            scales = (integers(numbers.exponents, side, 1).int() + 127 << 23).view(torch.float32)
            return magnitudes.mul_(integers((0, 2), side, depth).mul_(2).sub_(1)).mul_(scales)

        return draw(self.pair[0]), draw(self.pair[1])

    def allow_other_rounding(self, first: Tensor) -> None:
        """Makes `first` the answer if a healthy library may have rounded it so.

        cuBLAS may split K and round each part to a 16-bit output, which changes many elements.
        NVFP4's global scale is inexact, which changes ties. Either way the bits must then repeat.
        """
        if self.answer.element_size() != 2:
            return
        wanted, eps = self.answer.float(), torch.finfo(self.answer.dtype).eps
        error = first.float() - wanted
        # One bad SM of the 58 of an L4 would change under 2%.
        changed = (error != 0).float().mean().item()
        explained = changed > (0 if self.mode.name == "nvfp4" else 0.05)
        # Sixteen roundings of a running sum err by 0.6 eps in the mean.
        close = error.norm() <= eps * wanted.norm()
        if explained and close and error.abs().max() <= 4 * eps * wanted.abs().max():
            self.answer, self.is_exact = first.clone(), False

    def _in_blocks(self, a: Tensor, b: Tensor) -> Callable[[], Tensor]:
        target, recipe = self.target, self.mode.recipe
        linear = target.build(Linear(b.shape[1], len(b), "off"), {"weight": b})

        def gemm() -> Tensor:
            with torch.no_grad(), target.autocast(recipe):
                return linear(a)

        return gemm


@contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before

"""The block recipes as TE defines them. Blocks run along the last axis of a matrix."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from te_conformance.reference.formats import E2M1, E4M3, FORMATS, Fp8Format, power_of_two_below
from te_conformance.reference.scaling import FP32_MAX, amax, fp32
from te_conformance.spec import Operand, Recipe

Rows = Tensor | slice
ALL = slice(None)

# The fixed signs of NVFP4's "random" Hadamard transform.
HADAMARD_SIGNS = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)


@dataclass(frozen=True)
class Blocks:
    scaled: Tensor
    """The elements before they are rounded."""
    elements: Tensor
    scales: Tensor
    """The dequantization scale of each element."""

    @property
    def values(self) -> Tensor:
        return self.elements * self.scales


def quantize(
    x: Tensor,
    recipe: Recipe,
    operand: Operand,
    generator: torch.Generator | None = None,
    rows: Rows = ALL,
) -> Blocks:
    """With a generator, NVFP4 rounds gradients stochastically, as the recipe does."""
    if recipe.blocks is None:
        raise ValueError(f"{recipe.scaling} scaling has no blocks")
    width, square = recipe.blocks.width, operand == "weight" and recipe.blocks.square_weights
    chosen = x[rows].double()
    largest = block_amax(x, width, width)[rows].double() if square else block_amax(chosen, 1, width)
    random = generator if operand == "gradient" and recipe.stochastic else None
    format = FORMATS[recipe.format_of(operand)]
    return _RULES[recipe.scaling](chosen, largest, format, amax(x), random)


def transposed(x: Tensor, recipe: Recipe, operand: Operand) -> Tensor:
    """The matrix that is quantized to give the column-wise copy."""
    return hadamard(x.T).bfloat16() if is_mixed(recipe, operand) else x.T


def is_mixed(recipe: Recipe, operand: Operand) -> bool:
    """Whether the column-wise copy passes through the Hadamard transform."""
    return recipe.blocks is not None and recipe.blocks.hadamard and operand != "weight"


def hadamard(x: Tensor) -> Tensor:
    """Transforms blocks of 16. It is orthogonal, so it cancels between a GEMM's two operands."""
    rows = [
        [sign * (-1) ** (i & j).bit_count() / 4 for j in range(16)]
        for i, sign in enumerate(HADAMARD_SIGNS)
    ]
    return (x.double().unflatten(-1, (-1, 16)) @ torch.tensor(rows).double()).flatten(-2)


def block_amax(x: Tensor, height: int, width: int) -> Tensor:
    """For each element, the largest magnitude in its block. Blocks at the edges may be partial."""
    rows, columns = x.shape
    padded = F.pad(x.abs(), (0, -columns % width, 0, -rows % height))
    tiles = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    return tiles.amax((1, 3), keepdim=True).expand_as(tiles).reshape(padded.shape)[:rows, :columns]


def e8m0(codes: Tensor) -> Tensor:
    return torch.where(codes == 255, torch.nan, 2.0 ** (codes.double() - 127))


def _fp32(x: Tensor) -> Tensor:
    return x.float().double()


def _block_scaling(x: Tensor, largest: Tensor, format: Fp8Format, *_: object) -> Blocks:
    """The largest power of two that keeps a block within format."""
    scale = power_of_two_below(_fp32((format.max / largest).clamp(max=FP32_MAX)))
    scale = torch.where(largest > 0, scale, 1)
    return Blocks(x * scale, format.round(x * scale), 1 / scale)


def _mxfp8(x: Tensor, largest: Tensor, format: Fp8Format, *_: object) -> Blocks:
    """E8M0 scales. Unlike the OCP MX rule, TE rounds the scale up, so that nothing clips."""
    needed = _fp32(largest * fp32(1 / format.max))
    below = power_of_two_below(needed)
    scales = torch.where(below < needed, 2 * below, below).clamp(2.0**-127, 2.0**127)
    return Blocks(x / scales, format.round(x / scales), scales)


def _nvfp4(
    x: Tensor, largest: Tensor, _: Fp8Format, overall: float, generator: torch.Generator | None
) -> Blocks:
    """An FP32 scale for the tensor brings each block's E4M3 scale into range."""
    top = E4M3.max * E2M1.max
    tensor_scale = fp32(min(top / overall, FP32_MAX)) if overall else 1.0
    block_scales = E4M3.round(_fp32(largest * fp32(tensor_scale * fp32(1 / E2M1.max))))
    encode = _fp32((1 / _fp32(block_scales * fp32(1 / tensor_scale))).clamp(max=FP32_MAX))
    scaled = _fp32(x * encode).clamp(-E2M1.max, E2M1.max)
    elements = E2M1.round(scaled)
    if generator is not None:
        step, chance = E2M1.spacing(scaled), torch.rand(x.shape, generator=generator)
        elements = (scaled / step + chance).floor() * step
    return Blocks(scaled, elements, block_scales * overall / top)


# Each takes the values, their blocks' amax, the FP8 format, the tensor's amax and a generator.
_RULES: dict[str, Callable[[Tensor, Tensor, Fp8Format, float, torch.Generator | None], Blocks]] = {
    "block_scaling": _block_scaling,
    "mxfp8": _mxfp8,
    "nvfp4": _nvfp4,
}

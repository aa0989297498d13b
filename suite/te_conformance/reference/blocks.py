"""The block recipes as TE defines them. Blocks run along the last axis of a matrix."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from te_conformance.reference.formats import E2M1, E4M3, power_of_two_below
from te_conformance.reference.scaling import FP32_MAX, amax, fp32
from te_conformance.spec import Operand, Recipe

# The fixed signs of NVFP4's "random" Hadamard transform.
HADAMARD_SIGNS = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)


@dataclass(frozen=True)
class Blocks:
    scaled: Tensor
    """The elements before they are rounded."""
    elements: Tensor
    scales: Tensor
    """For each element, the factor that restores its magnitude."""

    @property
    def values(self) -> Tensor:
        return self.elements * self.scales


def quantize(
    x: Tensor, recipe: Recipe, operand: Operand, generator: torch.Generator | None = None
) -> Blocks:
    """With a generator, NVFP4 rounds gradients stochastically, as the recipe does."""
    x, weight = x.double(), operand == "weight"
    if recipe.scaling == "block_scaling":
        return _block_scaling(x, block_amax(x, 128 if weight else 1, 128))
    if recipe.scaling == "mxfp8":
        return _mxfp8(x, block_amax(x, 1, 32))
    largest = block_amax(x, 16 if weight else 1, 16)
    return _nvfp4(x, largest, generator if operand == "gradient" else None)


def quantize_columns(
    x: Tensor, recipe: Recipe, operand: Operand, generator: torch.Generator | None = None
) -> Blocks:
    """The copy whose blocks run down the columns, transposed."""
    if recipe.scaling == "nvfp4" and operand != "weight":
        return quantize(hadamard(x.T).bfloat16(), recipe, operand, generator)
    return quantize(x.T, recipe, operand, generator)


def hadamard(x: Tensor) -> Tensor:
    """Mixes each 16 values orthogonally, so that it cancels between the operands of a GEMM."""
    rows = [
        [sign * (-1) ** (i & j).bit_count() / 4 for j in range(16)]
        for i, sign in enumerate(HADAMARD_SIGNS)
    ]
    return (x.double().unflatten(-1, (-1, 16)) @ torch.tensor(rows).double()).flatten(-2)


def block_amax(x: Tensor, height: int, width: int) -> Tensor:
    """For each element, the largest magnitude in its block. Blocks at the edges may be partial."""
    pooled = F.max_pool2d(x.abs()[None], (height, width), ceil_mode=True)[0]
    return pooled[torch.arange(x.shape[0]) // height][:, torch.arange(x.shape[1]) // width]


def e8m0(codes: Tensor) -> Tensor:
    return torch.where(codes == 255, torch.nan, 2.0 ** (codes.double() - 127))


def _fp32(x: Tensor) -> Tensor:
    return x.float().double()


def _block_scaling(x: Tensor, largest: Tensor) -> Blocks:
    """The largest power of two that keeps a block within E4M3."""
    scale = power_of_two_below(_fp32((E4M3.max / largest).clamp(max=FP32_MAX)))
    scale = torch.where(largest > 0, scale, 1)
    return Blocks(x * scale, E4M3.round(x * scale), 1 / scale)


def _mxfp8(x: Tensor, largest: Tensor) -> Blocks:
    """The same idea in a byte. Unlike the OCP rule it rounds up, so that nothing clips."""
    needed = _fp32(largest * fp32(1 / E4M3.max))
    below = power_of_two_below(needed)
    scales = torch.where(below < needed, 2 * below, below).clamp(2.0**-127, 2.0**127)
    return Blocks(x / scales, E4M3.round(x / scales), scales)


def _nvfp4(x: Tensor, largest: Tensor, generator: torch.Generator | None) -> Blocks:
    """An FP32 scale for the tensor brings each block's E4M3 scale into range."""
    top = E4M3.max * E2M1.max
    tensor_scale = fp32(min(top / amax(x), FP32_MAX)) if amax(x) else 1.0
    block_scales = E4M3.round(_fp32(largest * fp32(tensor_scale * fp32(1 / E2M1.max))))
    encode = _fp32((1 / _fp32(block_scales * fp32(1 / tensor_scale))).clamp(max=FP32_MAX))
    scaled = _fp32(x * encode).clamp(-E2M1.max, E2M1.max)
    elements = E2M1.round(scaled)
    if generator is not None:
        step, chance = E2M1.spacing(scaled), torch.rand(x.shape, generator=generator)
        elements = (scaled / step + chance).floor() * step
    return Blocks(scaled, elements, block_scales * amax(x) / top)

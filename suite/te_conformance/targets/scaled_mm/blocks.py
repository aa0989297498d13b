"""Casts with a scale for each block."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from te_conformance.spec import Operand, Recipe
from te_conformance.targets.base import BlockCast

WIDTHS = {"block_scaling": 128, "mxfp8": 32, "nvfp4": 16}
_LARGEST = torch.finfo(torch.float32).max
_FLIPPED = 0b1101_0111_1110_1000  # Bit i: NVFP4's Hadamard transform negates input i.


@dataclass(frozen=True)
class Blocked:
    elements: Tensor
    """FP32 numbers that the element format holds exactly."""
    scales: Tensor
    """One for each block."""
    block: tuple[int, int]
    amax: Tensor | None = None
    """NVFP4's second level: every scale is further multiplied by amax / (448 * 6)."""

    def spread_scales(self) -> Tensor:
        spread = self.scales.repeat_interleave(self.block[0], 0).repeat_interleave(self.block[1], 1)
        return spread[: self.elements.shape[0], : self.elements.shape[1]]

    def unpacked(self) -> BlockCast:
        scales = self.spread_scales().cpu().double()
        if self.amax is not None:
            scales = scales * self.amax.item() / (448 * 6)
        return BlockCast(self.elements.cpu(), scales)


def cast(x: Tensor, recipe: Recipe, operand: Operand, columnwise: bool = False) -> Blocked:
    fp4, width = recipe.scaling == "nvfp4", WIDTHS[recipe.scaling]
    height = width if operand == "weight" and recipe.scaling != "mxfp8" else 1
    x = (x.T if columnwise else x).detach().float()
    if fp4 and columnwise and operand != "weight":
        x = _hadamard(x).bfloat16().float()
    rows, columns = x.shape
    tiles = F.pad(x, (0, -columns % width, 0, -rows % height))
    tiles = tiles.reshape(-1, height, tiles.shape[1] // width, width)
    largest = tiles.abs().amax((1, 3), keepdim=True)
    amax = largest.max() if fp4 else None
    if amax is None:
        scales = _power_of_two(largest, recipe)
        elements = (tiles / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    else:
        outer = (torch.full_like(amax, 448 * 6) / amax).clamp(max=_LARGEST)
        scales = (largest * (outer * (1 / 6))).clamp(max=448).to(torch.float8_e4m3fn).float()
        inner = (scales * outer.reciprocal()).reciprocal().clamp(max=_LARGEST)
        elements = _to_fp4(tiles * inner, stochastic=operand == "gradient")
    elements = elements.flatten(2).flatten(0, 1)[:rows, :columns]
    return Blocked(elements, scales[:, 0, :, 0], (height, width), amax)


def _power_of_two(largest: Tensor, recipe: Recipe) -> Tensor:
    if recipe.scaling == "block_scaling":
        encode = (torch.full_like(largest, 448) / largest).clamp(max=_LARGEST)
        encode = (encode.view(torch.int32) >> 23 << 23).view(torch.float32)
        return torch.where(largest > 0, encode.reciprocal(), 1)
    bits = (largest * (1 / 448)).view(torch.int32)
    # Byte 0 stands for 2^-127, which is half of FP32's smallest normal number.
    exponent = torch.where(bits <= 1 << 22, 0, (bits + (1 << 23) - 1) >> 23)
    return (exponent << 23).clamp(min=1 << 22).view(torch.float32)


def _to_fp4(x: Tensor, stochastic: bool) -> Tensor:
    magnitude = x.abs().clamp(max=6)
    step = torch.where(magnitude < 2, 0.5, torch.where(magnitude < 4, 1.0, 2.0))
    steps = magnitude / step
    steps = steps.floor() + (torch.rand_like(x) < steps.frac()) if stochastic else steps.round()
    return (steps * step).copysign(x)


def _hadamard(x: Tensor) -> Tensor:
    signs = 1 - 2 * (_FLIPPED >> torch.arange(16, device=x.device) & 1)
    x = x.reshape(len(x), -1, 16) * signs / 4
    for span in (1, 2, 4, 8):
        first, second = x.unflatten(-1, (-1, 2, span)).unbind(-2)
        x = torch.stack([first + second, first - second], -2).flatten(2)
    return x.flatten(1)

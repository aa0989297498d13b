"""Per-tensor FP8 casts and their scales, without device syncs."""

from typing import NamedTuple

import torch
from torch import Tensor, distributed, nn

from te_conformance.spec import Format, Operand, Recipe

DTYPES = {"E4M3": torch.float8_e4m3fn, "E5M2": torch.float8_e5m2}


class Fp8(NamedTuple):
    data: Tensor
    scale_inv: Tensor

    def transposed(self) -> "Fp8":
        return Fp8(self.data.T.contiguous(), self.scale_inv)


def amax_of(x: Tensor) -> Tensor:
    return x.detach().abs().amax().float()


def cast(x: Tensor, format: Format, scale: Tensor) -> Fp8:
    top = torch.finfo(DTYPES[format]).max
    # On overflow `.to` gives NaN, Inf or the maximum, depending on format and torch version.
    data = (x.detach().float() * scale).clamp_(-top, top).to(DTYPES[format])
    return Fp8(data.contiguous(), scale.reciprocal())


def current_scale(amax: Tensor, format: Format) -> Tensor:
    return _scale(amax, format, margin=0, otherwise=torch.ones_like(amax))


def _scale(amax: Tensor, format: Format, margin: int, otherwise: Tensor) -> Tensor:
    # Divide two tensors: `number / tensor` multiplies by a reciprocal, which rounds twice.
    top = torch.full_like(amax, torch.finfo(DTYPES[format]).max / 2**margin)
    scale = (top / amax).clamp(max=torch.finfo(torch.float32).max)
    return torch.where((amax > 0) & amax.isfinite(), scale, otherwise)


class Caster(nn.Module):
    """Casts one operand of one GEMM, and keeps its delayed-scaling state."""

    def __init__(self, operand: Operand) -> None:
        super().__init__()
        self.operand = operand
        # Not buffers: they stay FP32 whatever the module's dtype, and the recipe sets the length.
        self.scale = torch.ones(())
        self.history = torch.zeros(0)

    def forward(self, x: Tensor, recipe: Recipe, training: bool = True) -> Fp8:
        format, amax = recipe.format_of(self.operand), amax_of(x)
        if recipe.scaling == "current":
            return cast(x, format, current_scale(amax, format))
        if len(self.history) != recipe.history:
            self.history = torch.zeros(recipe.history)
        self.scale, self.history = self.scale.to(x.device), self.history.to(x.device)
        fp8 = cast(x, format, self.scale)
        if training:
            self.update(amax, recipe)
        return fp8

    def update(self, amax: Tensor, recipe: Recipe) -> None:
        if distributed.is_initialized():
            distributed.all_reduce(amax, distributed.ReduceOp.MAX)
        window = torch.cat([self.history[1:], amax[None]])
        chosen = window.max() if recipe.amax_algo == "max" else amax
        scale = _scale(chosen, recipe.format_of(self.operand), recipe.margin, self.scale)
        window[0].zero_()
        self.scale = torch.where(amax != 0, scale, self.scale)
        self.history = torch.where(amax != 0, window, self.history)

    def get_extra_state(self) -> Tensor:
        return torch.cat([self.scale[None], self.history])

    def set_extra_state(self, state: Tensor) -> None:
        self.scale, self.history = state[0].clone(), state[1:].clone()

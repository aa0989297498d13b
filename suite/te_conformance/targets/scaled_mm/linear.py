"""The three GEMMs of a linear layer, unquantized or in FP8."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from te_conformance.spec import Recipe
from te_conformance.targets.scaled_mm.block_gemm import BlockLinear
from te_conformance.targets.scaled_mm.casts import Caster, Fp8

_recipe: Recipe | None = None


@contextmanager
def autocast(recipe: Recipe | None) -> Iterator[None]:
    global _recipe
    if recipe and recipe.format == "E5M2":
        raise ValueError("pure E5M2 is not supported: no FP8 GEMM takes two E5M2 operands")
    outer, _recipe = _recipe, recipe
    try:
        yield
    finally:
        _recipe = outer


def active_recipe() -> Recipe | None:
    return _recipe


def unquantized(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.device.type != "cpu":
        return F.linear(x, weight, bias)
    # Most CPUs lack 16-bit GEMMs, and PyTorch's substitute is up to 80 times slower than this.
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


def scaled_mm(
    a: Fp8, b: Fp8, dtype: torch.dtype, bias: Tensor | None = None, fast: bool = False
) -> Tensor:
    """`a @ b.T + bias`. Row-major operands give the one layout that Hopper and Ada accept."""
    if bias is not None and dtype == torch.float32:  # CUDA refuses a bias with FP32 output.
        return scaled_mm(a, b, dtype, fast=fast) + bias
    return torch._scaled_mm(
        a.data, b.data.T, a.scale_inv, b.scale_inv, bias=bias, out_dtype=dtype, use_fast_accum=fast
    )


class Gemm(nn.Module):
    """Applies a weight and a bias under the active recipe."""

    def __init__(self) -> None:
        super().__init__()
        self.input = Caster("input")
        self.weight = Caster("weight")
        self.gradient = Caster("gradient")

    def forward(self, x: Tensor, weight: Tensor | Fp8, bias: Tensor | None) -> Tensor:
        if _recipe is None:
            if isinstance(weight, Fp8):
                weight = weight.data.float() * weight.scale_inv
            return unquantized(x, weight.to(x.dtype), bias)
        device = x.device.type
        amp = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if amp else x.dtype
        bias = None if bias is None else bias.to(dtype)
        rows = x.reshape(-1, x.shape[-1])
        if _recipe.blocks:
            y = BlockLinear.apply(rows, weight, bias, _recipe, dtype)
        else:
            y = _Fp8Linear.apply(rows, weight, bias, self, _recipe, dtype, torch.is_grad_enabled())
        return y.view(*x.shape[:-1], -1)


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | Fp8,
        bias: Tensor | None,
        gemm: Gemm,
        recipe: Recipe,
        dtype: torch.dtype,
        training: bool,
    ) -> Tensor:
        x8 = gemm.input(x, recipe, training)
        weight8 = weight if isinstance(weight, Fp8) else gemm.weight(weight, recipe, training)
        ctx.save_for_backward(*x8, *weight8)
        ctx.gemm, ctx.recipe = gemm, recipe
        return scaled_mm(x8, weight8, dtype, bias, fast=True)  # As TE's forward GEMM does.

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        x8, weight8 = Fp8(*saved[:2]), Fp8(*saved[2:])
        dy8 = ctx.gemm.gradient(dy, ctx.recipe)
        wants_dx, wants_dweight, wants_dbias = ctx.needs_input_grad[:3]
        return (
            scaled_mm(dy8, weight8.transposed(), dy.dtype) if wants_dx else None,
            scaled_mm(dy8.transposed(), x8.transposed(), dy.dtype) if wants_dweight else None,
            dy.sum(0) if wants_dbias else None,
            *[None] * 4,
        )

"""GEMMs of block-scaled operands: on `torch._scaled_mm` where it has the kernel, else emulated."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from te_conformance.spec import Recipe
from te_conformance.targets.scaled_mm.blocks import Blocked, cast


class BlockLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.recipe = recipe
        y = multiply(cast(x, recipe, "input"), cast(weight, recipe, "weight"), recipe.scaling)
        return (y if bias is None else y + bias).to(dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), recipe = ctx.saved_tensors, ctx.recipe
        dy_t, x_t = cast(dy, recipe, "gradient", True), cast(x, recipe, "input", True)
        dx = multiply(
            cast(dy, recipe, "gradient"), cast(weight, recipe, "weight", True), recipe.scaling
        )
        dweight = multiply(dy_t, x_t, recipe.scaling)
        dbias = dy.sum(0) if ctx.needs_input_grad[2] else None
        return dx.to(dy.dtype), dweight.to(dy.dtype), dbias, None, None


def multiply(a: Blocked, b: Blocked, recipe: str) -> Tensor:
    """`a @ b.T` in FP32."""
    product = (native if has_kernel(recipe, a.elements.device) else _emulated)(a, b, recipe)
    if a.amax is None or b.amax is None:
        return product
    return product * (a.amax / (448 * 6)) * (b.amax / (448 * 6))


def has_kernel(recipe: str, device: torch.device) -> bool:
    return device.type == "cuda" and _cuda_accepts(recipe)


@cache
def _cuda_accepts(recipe: Any) -> bool:
    """Whether torch accepts the call. The checks test whether the result is correct."""
    if torch.cuda.get_device_capability()[0] not in ((9,) if recipe == "block_scaling" else (10,)):
        return False
    x, quantized = torch.ones(128, 128, device="cuda"), Recipe(recipe, "E4M3")
    try:
        native(cast(x, quantized, "input"), cast(x, quantized, "weight"), recipe)
        native(cast(x, quantized, "input"), cast(x, quantized, "input"), recipe)
    except (RuntimeError, ValueError, AttributeError):  # An older torch or CUDA.
        return False
    return True


def _emulated(a: Blocked, b: Blocked, recipe: str) -> Tensor:
    """These values have at most seven significant bits, so even TF32 represents them exactly."""
    return (a.elements * a.spread_scales()) @ (b.elements * b.spread_scales()).T


def native(a: Blocked, b: Blocked, recipe: str) -> Tensor:
    (a_data, a_scales), (b_data, b_scales) = _for_cublas(a, recipe), _for_cublas(b, recipe)
    b_scales = b_scales.T if recipe == "block_scaling" else b_scales
    product = torch._scaled_mm(a_data, b_data.T, a_scales, b_scales, out_dtype=torch.float32)
    return product[: len(a.elements), : len(b.elements)].contiguous()


def _for_cublas(x: Blocked, recipe: str) -> tuple[Tensor, Tensor]:
    """Zero-pads to tiles of 128 rows by 4 blocks, whose layout is the same in every torch."""
    (rows, columns), (height, width) = x.elements.shape, x.block
    elements = F.pad(x.elements, (0, -columns % (4 * width), 0, -rows % 128)).contiguous()
    missing = (
        elements.shape[1] // width - x.scales.shape[1],
        len(elements) // height - len(x.scales),
    )
    scales = F.pad(x.scales, (0, missing[0], 0, missing[1]), value=1).contiguous()
    if recipe == "block_scaling":
        return elements.to(torch.float8_e4m3fn), scales if height > 1 else scales.T.contiguous().T
    scales = swizzled(scales.repeat_interleave(height, 0))
    if recipe == "mxfp8":
        exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
        return elements.to(torch.float8_e4m3fn), exponents.view(torch.float8_e8m0fnu)
    return packed_fp4(elements).view(torch.float4_e2m1fn_x2), scales.to(torch.float8_e4m3fn)


def swizzled(scales: Tensor) -> Tensor:
    """cuBLAS's order: tiles of 128 rows by 4 scales, with each tile's four quarters interleaved."""
    return scales.view(-1, 4, 32, scales.shape[1] // 4, 4).transpose(1, 3).flatten()


def packed_fp4(elements: Tensor) -> Tensor:
    magnitude = elements.abs()
    codes = torch.minimum(torch.minimum(2 * magnitude, magnitude + 2), magnitude / 2 + 4)
    codes = (codes + 8 * elements.signbit()).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4

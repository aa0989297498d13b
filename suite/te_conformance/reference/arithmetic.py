"""Two ways to evaluate a module in float64: exactly, and with the roundings of a precision."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from te_conformance.reference import blocks, scaling
from te_conformance.reference.blocks import ALL, Rows
from te_conformance.reference.formats import FORMATS, truncate
from te_conformance.spec import FP32, OPERANDS, Operand, Precision

Rounding = Callable[[Tensor], Tensor]

TF32_MANTISSA_BITS = 10


class Exact:
    def store(self, x: Tensor) -> Tensor:
        """Marks where a tensor, and later its gradient, is rounded to the storage dtype."""
        return x

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """A matmul that FP8 recipes leave unquantized."""
        return a @ b

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight.T

    def add_bias(self, y: Tensor, bias: Tensor) -> Tensor:
        return y + bias

    def as_fp8(self, x: Tensor) -> Tensor:
        """Marks a tensor that a GEMM writes in FP8."""
        return x

    def with_fp8_gradient(self, x: Tensor) -> Tensor:
        """Marks a tensor whose gradient a GEMM writes in FP8."""
        return x


class Ideal(Exact):
    """Rounds wherever the precision allows it, and is exact in between.

    Delayed scaling is modelled in its steady state, as after several steps on the same batch.
    """

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.generator = torch.Generator().manual_seed(0)  # For stochastic rounding.

    def store(self, x: Tensor) -> Tensor:
        def rounding(values: Tensor) -> Tensor:
            return values.to(self.precision.dtype).double()

        return _Round.apply(x, rounding, rounding)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if self.precision.dtype != torch.float32:
            return a @ b
        # TE's FP32 GEMMs always use TF32. Assume truncation, the worst case.
        return _product(a, b, _tf32, _tf32, _tf32)

    def add_bias(self, y: Tensor, bias: Tensor) -> Tensor:
        recipe = self.precision.recipe
        if self.precision.unquantized != FP32 or (recipe and not recipe.backward):
            return y + bias
        # The weight gradient's GEMM may sum the bias gradient too, from its TF32 operand.
        return y + _Round.apply(bias.expand_as(y), torch.clone, _tf32)

    def as_fp8(self, x: Tensor) -> Tensor:
        return _Round.apply(x, partial(self.quantize, "input"), torch.clone)

    def with_fp8_gradient(self, x: Tensor) -> Tensor:
        return _Round.apply(x, torch.clone, partial(self.quantize, "gradient"))

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.precision.recipe is None:
            return self.matmul(x, weight.T)
        if self.precision.recipe.backward:
            return self._with_unquantized_backward(x, weight)
        if self.precision.recipe.blocks:
            return _BlockLinear.apply(x.flatten(0, -2), weight, self).unflatten(0, x.shape[:-1])
        casts = (partial(self.quantize, operand) for operand in OPERANDS)
        return _product(x, weight.T, *casts)

    def _with_unquantized_backward(self, x: Tensor, weight: Tensor) -> Tensor:
        assert self.precision.recipe is not None
        cast_x = self.quantize("input", x.detach().flatten(0, -2)).view(x.shape)
        cast_weight = self.quantize("weight", weight.detach())
        if self.precision.recipe.backward == "dequantized":
            x, weight = standing_for(x, cast_x), standing_for(weight, cast_weight)
        return standing_for(
            self.matmul(self.store(x), self.store(weight).T), cast_x @ cast_weight.T
        )

    def quantize(self, operand: Operand, x: Tensor, rows: Rows = ALL) -> Tensor:
        recipe = self.precision.recipe
        assert recipe is not None
        if recipe.blocks:
            return blocks.quantize(x, recipe, operand, self.generator, rows).values
        format = FORMATS[recipe.format_of(operand)]
        scale = scaling.scale_for(scaling.amax(x), format, recipe.margin)
        if recipe.power_2_scales:
            scale = 2.0 ** math.floor(math.log2(scale))
        return scaling.quantize(x[rows], format, scale)

    def quantize_columns(self, operand: Operand, x: Tensor, columns: Rows = ALL) -> Tensor:
        """The column-wise copy. Blocks run along the reduction axis, so it is requantized."""
        assert self.precision.recipe is not None
        return self.quantize(operand, blocks.transposed(x, self.precision.recipe, operand), columns)


class _BlockLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ideal: Ideal) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.ideal = ideal
        return ideal.quantize("input", x) @ ideal.quantize("weight", weight).T

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, weight), columns = ctx.saved_tensors, ctx.ideal.quantize_columns
        dx = ctx.ideal.quantize("gradient", dy) @ columns("weight", weight).T
        return dx, columns("gradient", dy) @ columns("input", x).T, None


def standing_for(x: Tensor, values: Tensor) -> Tensor:
    """Has these values, and passes its gradient on to `x`."""
    return _Round.apply(x, lambda _: values, torch.clone)


def _tf32(x: Tensor) -> Tensor:
    return truncate(x, TF32_MANTISSA_BITS)


def _product(a: Tensor, b: Tensor, of_a: Rounding, of_b: Rounding, of_gradient: Rounding) -> Tensor:
    product = _Round.apply(a, of_a, torch.clone) @ _Round.apply(b, of_b, torch.clone)
    return _Round.apply(product, torch.clone, of_gradient)


class _Round(torch.autograd.Function):
    """Applies one rounding in the forward pass and another to the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, of_value: Rounding, of_gradient: Rounding) -> Tensor:
        ctx.of_gradient = of_gradient
        return of_value(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.of_gradient(gradient), None, None

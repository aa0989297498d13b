"""Compares a module's output and gradients with the exact and ideal references."""

from collections.abc import Mapping
from itertools import permutations

import torch
from torch import Tensor

from te_conformance.judge.attention import levelled
from te_conformance.judge.gemm import Product, judge_gemm, shrinkage, split_k_noise
from te_conformance.judge.measure import Measure
from te_conformance.judge.statistically import judge_tensor
from te_conformance.reference.arithmetic import TF32_MANTISSA_BITS
from te_conformance.spec import OPERANDS, Attending, Attention, ModuleSpec, Precision

Results = Mapping[str, Tensor]


def judge_module(
    spec: ModuleSpec, precision: Precision, got: Results, exact: Results, ideal: Results
) -> list[Measure]:
    drift, quantized = drift_of(spec, precision), precision.recipe is not None
    split = 0.0 if quantized else _split_k_noise(spec, precision, ideal["output"])
    if isinstance(spec, Attention):
        got, exact, ideal = (levelled(results, exact) for results in (got, exact, ideal))
    measures = []
    for name in exact:
        kinked = _behind_a_kink(spec, name)
        measures += judge_tensor(
            name, got[name], exact[name], ideal[name], quantized, drift, kinked, split
        )
    return measures


def linear_products(operands: Mapping[str, Tensor]) -> dict[str, Product]:
    """Reference products of a Linear's three GEMMs under per-tensor scaling."""
    x, weight, dy = (operands[name].flatten(0, -2) for name in OPERANDS)
    return {
        "output": Product.of(x, weight),
        "grad(input)": Product.of(dy, weight.T),
        "grad(weight)": Product.of(dy.T, x.T),
    }


def judge_fp8_linear(
    got: Results,
    products: Mapping[str, Product],
    bias: Tensor | None = None,
    gaussian: bool = True,
) -> list[Measure]:
    """TE uses fast accumulation in the forward GEMM only."""
    measures = judge_gemm("output", got["output"], products["output"], True, bias, gaussian)
    for name in ("grad(input)", "grad(weight)"):
        measures += judge_gemm(name, got[name], products[name], False, None, gaussian)
    return measures


def _split_k_noise(spec: ModuleSpec, precision: Precision, output: Tensor) -> float:
    """The worst split-K noise among the fprop, dgrad and wgrad GEMMs of the module's weights."""
    tokens = output.shape[:-1].numel()
    weights = [shape for shape in spec.parameters().values() if len(shape) == 2]
    gemms = (sizes for shape in weights for sizes in permutations([tokens, *shape]))
    return max((split_k_noise(m, n, k, precision.dtype) for m, n, k in gemms), default=0.0)


def _behind_a_kink(spec: ModuleSpec, name: str) -> bool:
    kinked = getattr(spec, "activation", None) in ("relu", "reglu", "clamped_swiglu")
    return kinked and name != "output" and "fc2_" not in name


def drift_of(spec: ModuleSpec, precision: Precision) -> float:
    """The bias toward zero that truncating hardware adds, summed over the module's GEMMs."""
    depths = [shape[1] for shape in spec.parameters().values() if len(shape) == 2]
    # Two truncated operands lose under one step together, and a squaring activation doubles that.
    tf32 = 2 * 2.0**-TF32_MANTISSA_BITS * (precision.dtype == torch.float32)
    attention = 2 * tf32 if isinstance(spec, Attending) else 0
    recipe = precision.recipe
    in_fp8 = sum(shrinkage(k, fast=True) for k in depths) if recipe else 0
    return attention + in_fp8 + tf32 * len(depths) * (recipe is None or recipe.backward is not None)

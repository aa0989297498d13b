"""Judges a module's output and every gradient with the sharpest test that is sound."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from te_conformance.judge.gemm import judge_gemm, shrinkage
from te_conformance.judge.measure import Measure
from te_conformance.judge.statistically import judge_tensor
from te_conformance.reference.arithmetic import TF32_MANTISSA_BITS
from te_conformance.spec import Attending, ModuleSpec, Precision

Results = Mapping[str, Tensor]


def judge_module(
    spec: ModuleSpec, precision: Precision, got: Results, exact: Results, ideal: Results
) -> list[Measure]:
    drift = _drift(spec, precision)
    quantized = precision.recipe is not None
    measures = []
    for name in exact:
        kinked = _behind_a_kink(spec, name)
        measures += judge_tensor(
            name, got[name], exact[name], ideal[name], quantized, drift, kinked
        )
    return measures


def judge_fp8_linear(
    got: Results,
    operands: Mapping[str, Tensor],
    bias: Tensor | None,
    unquantized_dy: Tensor,
    gaussian: bool = True,
) -> list[Measure]:
    """`operands` are as the recipe quantizes them. TE accumulates fast in the forward GEMM only."""
    x, weight, dy = (operands[name].flatten(0, -2) for name in ("input", "weight", "gradient"))
    x_t, weight_t, dy_t = (
        operands.get(f"{name}.T", rows.T)
        for name, rows in (("input", x), ("weight", weight), ("gradient", dy))
    )
    judge = partial(judge_gemm, gaussian=gaussian)
    measures = [
        *judge("output", got["output"], x, weight, fast=True, bias=bias),
        *judge("grad(input)", got["grad(input)"], dy, weight_t, fast=False),
        *judge("grad(weight)", got["grad(weight)"], dy_t, x_t, fast=False),
    ]
    if bias is None:
        return measures
    exact = unquantized_dy.double().flatten(0, -2).sum(0)
    rounded = exact.to(bias.dtype)
    return measures + judge_tensor("grad(bias)", got["grad(bias)"], exact, rounded)


def _behind_a_kink(spec: ModuleSpec, name: str) -> bool:
    kinked = getattr(spec, "activation", None) in ("relu", "reglu")
    return kinked and name != "output" and "fc2_" not in name


def _drift(spec: ModuleSpec, precision: Precision) -> float:
    """Truncating hardware shrinks a result a little in each GEMM that it passes."""
    depths = [shape[1] for shape in spec.parameters().values() if len(shape) == 2]
    # Two truncated operands lose under one step together, and a squaring activation doubles that.
    tf32 = 2 * 2.0**-TF32_MANTISSA_BITS * (precision.dtype == torch.float32)
    attention = 2 * tf32 if isinstance(spec, Attending) else 0
    if precision.recipe:
        return attention + sum(shrinkage(k, fast=True) for k in depths)
    return attention + tf32 * len(depths)

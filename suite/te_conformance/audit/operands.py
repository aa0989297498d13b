"""The operands of a layer's GEMMs. Those inside fused modules are recomputed."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from te_conformance.audit.layers import Call, Layer, is_quantized
from te_conformance.spec import NORM_EPS
from te_conformance.targets.scaled_mm import modules
from te_conformance.targets.scaled_mm.linear import unquantized

Operands = dict[str, Tensor]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **modules.ACTIVATIONS,
    "silu": F.silu,
    "glu": torch.sigmoid,
    "qgeglu": modules.ACTIVATIONS["qgelu"],
    "sreglu": modules.ACTIVATIONS["srelu"],
}


def of(layer: Layer, call: Call) -> tuple[Operands, Callable[[Tensor], Operands]]:
    """The forward operands, and a function from the output's gradient to the backward ones."""
    weights = {prefix: _values(layer, prefix, w) for prefix, w in layer.weights().items()}
    x = _normalized(layer, call.x.dequantize() if is_quantized(call.x) else call.x.detach())
    if "fc1_" in weights:
        return _of_mlp(layer, x, weights["fc1_"], weights["fc2_"])

    def by_group(operand: str, rows: Tensor) -> Operands:
        parts = rows.flatten(0, -2).split(call.groups) if layer.grouped else [rows]
        return {p + operand: part for p, part in zip(weights, parts, strict=True) if part.numel()}

    inputs = by_group("input", x)
    used = {f"{prefix}weight": w for prefix, w in weights.items() if f"{prefix}input" in inputs}
    return inputs | used, partial(by_group, "gradient")


def _of_mlp(
    layer: Layer, x: Tensor, fc1: Tensor, fc2: Tensor
) -> tuple[Operands, Callable[[Tensor], Operands]]:
    seen = {"fc1_input": x, "fc1_weight": fc1, "fc2_weight": fc2}
    activation = _activation(layer)
    if activation is None:
        return seen, lambda dy: {"fc2_gradient": dy}
    bias = getattr(layer.module, "fc1_bias", None)
    bias = bias.to(x.dtype) if bias is not None and bias.numel() else None
    hidden = unquantized(x, fc1.to(x.dtype), bias).requires_grad_()

    def backward(dy: Tensor) -> Operands:
        inner = unquantized(dy, fc2.T.to(dy.dtype)).reshape(*hidden.shape[:-1], -1)
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(activation(hidden), hidden, inner)
        return {"fc1_gradient": gradient, "fc2_gradient": dy}

    return seen | {"fc2_input": activation(hidden)}, backward


def _values(layer: Layer, prefix: str, weight: Tensor) -> Tensor:
    if hasattr(weight, "_quantizer"):
        return weight.dequantize()
    scale_inv = getattr(layer.module, f"{prefix}weight_scale_inv", None)
    return weight.detach() if scale_inv is None else weight.float() * scale_inv


def _normalized(layer: Layer, x: Tensor) -> Tensor:
    module = layer.module
    if not hasattr(module, "layer_norm_weight"):
        return x
    gamma = module.layer_norm_weight.float() + getattr(module, "spec", module).zero_centered_gamma
    beta, eps = getattr(module, "layer_norm_bias", None), getattr(module, "eps", NORM_EPS)
    if beta is None:
        return F.rms_norm(x.float(), gamma.shape, gamma, eps).to(x.dtype)
    return F.layer_norm(x.float(), gamma.shape, gamma, beta.float(), eps).to(x.dtype)


def _activation(layer: Layer) -> Callable[[Tensor], Tensor] | None:
    name = getattr(layer.module, "spec", layer.module).activation
    function = _ACTIVATIONS.get(name)
    if function is None or not name.endswith("glu"):
        return function

    def gated(hidden: Tensor) -> Tensor:
        gate, value = hidden.chunk(2, dim=-1)
        return function(gate) * value

    return gated

"""A target's own modules, which run any precision themselves. Fused operands are recomputed."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from te_conformance.audit.layers.base import Call, Layer, Operands, Tensors, values
from te_conformance.spec import NORM_EPS
from te_conformance.targets.scaled_mm import modules
from te_conformance.targets.scaled_mm.linear import unquantized

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **modules.ACTIVATIONS,
    "silu": F.silu,
    "glu": torch.sigmoid,
    "qgeglu": modules.ACTIVATIONS["qgelu"],
    "sreglu": modules.ACTIVATIONS["srelu"],
}


class LibraryModule(Layer):
    """Linear, LayerNormLinear, LayerNormMLP or GroupedLinear."""

    def weights(self) -> Tensors:
        module = self.module
        if hasattr(module, "fc1_weight"):
            return {"fc1_": module.fc1_weight, "fc2_": module.fc2_weight}
        if self.grouped:
            return super().weights()
        parts = [p for p in module.parameters(recurse=False) if p.dim() == 2]
        return {"": parts[0] if len(parts) == 1 else torch.cat(parts)}  # Query, key and value.

    def parameters(self, gemm: str) -> Tensors:
        return dict(self.module.named_parameters(recurse=False))

    def operands(self, call: Call) -> Operands:
        x = self._normalized(values(call.x))
        if self.grouped:
            return super().operands(call)
        weights = {f"{p}weight": self._dequantized(p, w) for p, w in self.weights().items()}
        if "fc1_weight" in weights:
            return self._operands_of_mlp(x, weights)
        return {"input": x} | weights, lambda dy: {"gradient": dy}

    def _operands_of_mlp(self, x: Tensor, weights: Tensors) -> Operands:
        seen, (fc1, fc2) = {"fc1_input": x} | weights, weights.values()
        activation = self._activation()
        if activation is None:
            return seen, lambda dy: {"fc2_gradient": dy}
        bias = getattr(self.module, "fc1_bias", None)
        bias = bias.to(x.dtype) if bias is not None and bias.numel() else None
        hidden = unquantized(x, fc1.to(x.dtype), bias).requires_grad_()

        def backward(dy: Tensor) -> Tensors:
            inner = unquantized(dy, fc2.T.to(dy.dtype)).reshape(*hidden.shape[:-1], -1)
            with torch.enable_grad():
                (gradient,) = torch.autograd.grad(activation(hidden), hidden, inner)
            return {"fc1_gradient": gradient, "fc2_gradient": dy}

        return seen | {"fc2_input": activation(hidden)}, backward

    def _dequantized(self, prefix: str, weight: Tensor) -> Tensor:
        scale_inv = getattr(self.module, f"{prefix}weight_scale_inv", None)
        return values(weight) if scale_inv is None else weight.float() * scale_inv

    def _normalized(self, x: Tensor) -> Tensor:
        module = self.module
        if not hasattr(module, "layer_norm_weight"):
            return x
        centered = getattr(module, "spec", module).zero_centered_gamma
        gamma = module.layer_norm_weight.float() + centered
        beta, eps = getattr(module, "layer_norm_bias", None), getattr(module, "eps", NORM_EPS)
        if beta is None:
            return F.rms_norm(x.float(), gamma.shape, gamma, eps).to(x.dtype)
        return F.layer_norm(x.float(), gamma.shape, gamma, beta.float(), eps).to(x.dtype)

    def _activation(self) -> Callable[[Tensor], Tensor] | None:
        name = getattr(self.module, "spec", self.module).activation
        function = _ACTIVATIONS.get(name)
        if function is None or not name.endswith("glu"):
            return function

        def gated(hidden: Tensor) -> Tensor:
            gate, value = hidden.chunk(2, dim=-1)
            return function(gate) * value

        return gated

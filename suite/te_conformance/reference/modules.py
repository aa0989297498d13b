"""The norms, linear layers and activations of modules. Autograd supplies the gradients."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from te_conformance.reference.arithmetic import Exact
from te_conformance.spec import NORM_EPS


def _gelu(x: Tensor) -> Tensor:
    return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": _gelu,
    "qgelu": lambda x: x / 2 * (1 + torch.tanh(0.851 * x)),
    "relu": lambda x: x * (x > 0),
    "srelu": lambda x: x * x * (x > 0),
    "silu": lambda x: x / 2 * (1 + torch.tanh(x / 2)),
}
_GATES = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu", "swiglu": "silu"}
ACTIVATIONS = _PLAIN | {name: _PLAIN[gate] for name, gate in _GATES.items()}
ACTIVATIONS["glu"] = lambda x: (1 + torch.tanh(x / 2)) / 2


@dataclass(frozen=True)
class Formulas:
    weights: Mapping[str, Tensor]
    arithmetic: Exact
    gemms: dict[str, tuple[Tensor, Tensor, Tensor]] = field(default_factory=dict)
    """The input, weight and product of each linear layer that has been evaluated."""

    def norm(
        self, name: str, x: Tensor, kind: str, zero_centered: bool = False, eps: float = NORM_EPS
    ) -> Tensor:
        gamma = self.weights[name + "weight"]
        if zero_centered:
            gamma = 1 + gamma
        x = self.arithmetic.store(x)
        if kind == "LayerNorm":
            x = x - x.mean(-1, keepdim=True)
        x = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
        return self.arithmetic.store(x * gamma + self.weights.get(name + "bias", 0))

    def linear(self, name: str, x: Tensor) -> Tensor:
        parts = [""] if f"{name}weight" in self.weights else ["query_", "key_", "value_"]
        weight = torch.cat([self.weights[f"{name}{part}weight"] for part in parts])
        product = self.arithmetic.linear(x, weight)
        self.gemms[name] = (x, weight, product)
        y = self.arithmetic.store(product)
        if f"{name}{parts[0]}bias" not in self.weights:
            return y
        bias = torch.cat([self.weights[f"{name}{part}bias"] for part in parts])
        return self.arithmetic.store(self.arithmetic.add_bias(y, bias))

    def group(self, index: int, rows: Tensor) -> Tensor:
        own = {name: self.weights.get(f"{name}{index}") for name in ("weight", "bias")}
        arithmetic = self.arithmetic if len(rows) else Exact()  # An empty group has no amax.
        return Formulas({k: w for k, w in own.items() if w is not None}, arithmetic).linear(
            "", rows
        )

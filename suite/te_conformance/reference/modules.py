"""Reference formulas of the modules. Autograd supplies the gradients."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from te_conformance.reference.arithmetic import Exact
from te_conformance.spec import (
    NORM_EPS,
    Attention,
    GroupedLinear,
    LayerNormLinear,
    LayerNormMLP,
    Linear,
    ModuleSpec,
    Norm,
    TransformerLayer,
)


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

    def module(self, spec: ModuleSpec, x: Tensor, padding: Tensor | None = None) -> Tensor:
        """`padding` is [batch, sequence], true where there is no token."""
        match spec:
            case Norm():
                return self.norm(spec, "", x)
            case Linear():
                return self.linear("", x)
            case LayerNormLinear():
                return self.linear("", self.norm(spec, "layer_norm_", x))
            case LayerNormMLP():
                return self.mlp(spec, "", x)
            case GroupedLinear():
                return torch.cat([self.group(i, rows) for i, rows in enumerate(x.split(spec.rows))])
            case TransformerLayer(layout="sbhd") | Attention(layout="sbhd"):
                batch_first = replace(spec, layout="bshd")
                return self.module(batch_first, x.transpose(0, 1), padding).transpose(0, 1)
            case Attention():
                parts = self.arithmetic.store(x).split(list(spec.parts.values()), -1)
                heads = (part.unflatten(-1, (-1, spec.channels)) for part in parts)
                return self.attention(*heads, hidden=_hidden(x, spec.mask, padding, spec.window))
            case TransformerLayer():
                return self.layer(spec, x, padding)

    def norm(
        self,
        spec: Norm | LayerNormLinear | LayerNormMLP | TransformerLayer,
        name: str,
        x: Tensor,
        eps: float = NORM_EPS,
    ) -> Tensor:
        gamma = self.weights[name + "weight"]
        if spec.zero_centered_gamma:
            gamma = 1 + gamma
        x = self.arithmetic.store(x)
        if spec.norm == "LayerNorm":
            x = x - x.mean(-1, keepdim=True)
        x = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
        return self.arithmetic.store(x * gamma + self.weights.get(name + "bias", 0))

    def linear(self, name: str, x: Tensor, parts: tuple[str, ...] = ("",)) -> Tensor:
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

    def mlp(self, spec: LayerNormMLP, name: str, x: Tensor) -> Tensor:
        hidden = self.linear(name + "fc1_", self.norm(spec, name + "layer_norm_", x))
        activated = ACTIVATIONS[spec.activation](hidden[..., : spec.ffn])
        if spec.gated:
            activated = self.arithmetic.store(activated) * hidden[..., spec.ffn :]
        return self.linear(name + "fc2_", self.arithmetic.store(activated))

    def layer(self, spec: TransformerLayer, x: Tensor, padding: Tensor | None) -> Tensor:
        name, store = "self_attention.layernorm_qkv.", self.arithmetic.store
        normed = self.norm(spec, name + "layer_norm_", x)
        qkv = self.linear(name, normed, parts=("query_", "key_", "value_"))
        heads = (part.unflatten(-1, (spec.heads, -1)) for part in qkv.chunk(3, -1))
        context = self.attention(*heads, hidden=_hidden(x, spec.mask, padding))
        x = store(x + self.linear("self_attention.proj.", context))
        return store(x + self.mlp(spec.mlp, "layernorm_mlp.", x))

    def attention(self, *qkv: Tensor, hidden: Tensor) -> Tensor:
        """Each is [batch, position, head, channel]. Neighbouring query heads may share a key."""
        store, matmul, heads = self.arithmetic.store, self.arithmetic.matmul, qkv[0].shape[2]
        query, key, value = (
            t.repeat_interleave(heads // t.shape[2], 2).transpose(1, 2) for t in qkv
        )
        scores = store(matmul(query, key.mT) / math.sqrt(query.shape[-1]))
        weights = store(scores.masked_fill(hidden, -math.inf).softmax(-1))
        return store(matmul(weights, value)).transpose(1, 2).flatten(2)


def _hidden(x: Tensor, mask: str, padding: Tensor | None, window: int | None = None) -> Tensor:
    """True where a query may not see a key."""
    position = torch.arange(x.shape[1])
    age = position[:, None] - position
    hidden = (age < 0) & ("causal" in mask)
    if window is not None:
        hidden = hidden | (age > window)
    return hidden if padding is None else hidden | padding[:, None, None, :]

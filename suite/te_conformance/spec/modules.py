"""Modules as plain data. Parameters have TE's names, so the same weights load on any target."""

from dataclasses import MISSING, dataclass, fields
from typing import Literal

Bias = Literal["on", "off", "returned"]
NormKind = Literal["LayerNorm", "RMSNorm"]
Mask = Literal["causal", "no_mask", "padding", "padding_causal"]
Shapes = dict[str, tuple[int, ...]]

NORM_EPS = 1e-5


@dataclass(frozen=True)
class Norm:
    width: int
    norm: NormKind = "LayerNorm"
    zero_centered_gamma: bool = False

    def parameters(self) -> Shapes:
        return _norm("", self.width, self.norm)


@dataclass(frozen=True)
class Linear:
    width: int
    out: int
    bias: Bias = "on"

    def parameters(self) -> Shapes:
        return _affine("", self.width, self.out, self.bias)


@dataclass(frozen=True)
class LayerNormLinear:
    width: int
    out: int
    bias: Bias = "on"
    norm: NormKind = "LayerNorm"
    zero_centered_gamma: bool = False

    def parameters(self) -> Shapes:
        return _norm("layer_norm_", self.width, self.norm) | _affine(
            "", self.width, self.out, self.bias
        )


@dataclass(frozen=True)
class LayerNormMLP:
    width: int
    ffn: int
    bias: Bias = "on"
    norm: NormKind = "LayerNorm"
    zero_centered_gamma: bool = False
    activation: str = "gelu"

    @property
    def gated(self) -> bool:
        return self.activation.endswith("glu")

    def parameters(self) -> Shapes:
        return (
            _norm("layer_norm_", self.width, self.norm)
            | _affine("fc1_", self.width, self.ffn * (2 if self.gated else 1), self.bias)
            | _affine("fc2_", self.ffn, self.width, self.bias)
        )


@dataclass(frozen=True)
class TransformerLayer:
    """A pre-norm self-attention layer without dropout."""

    width: int
    ffn: int
    heads: int
    bias: Literal["on", "off"] = "on"
    norm: NormKind = "LayerNorm"
    zero_centered_gamma: bool = False
    activation: str = "gelu"
    mask: Mask = "causal"
    layout: Literal["sbhd", "bshd"] = "sbhd"

    @property
    def mlp(self) -> LayerNormMLP:
        return LayerNormMLP(
            self.width, self.ffn, self.bias, self.norm, self.zero_centered_gamma, self.activation
        )

    def parameters(self) -> Shapes:
        qkv = "self_attention.layernorm_qkv."
        shapes = _norm(f"{qkv}layer_norm_", self.width, self.norm)
        for prefix in (f"{qkv}query_", f"{qkv}key_", f"{qkv}value_", "self_attention.proj."):
            shapes |= _affine(prefix, self.width, self.width, self.bias)
        return shapes | {f"layernorm_mlp.{name}": s for name, s in self.mlp.parameters().items()}


@dataclass(frozen=True)
class GroupedLinear:
    """One Linear for each group of consecutive rows."""

    width: int
    out: int
    rows: tuple[int, ...]
    bias: Literal["on", "off"] = "on"

    def parameters(self) -> Shapes:
        shapes = _affine("", self.width, self.out, self.bias).items()
        return {f"{name}{i}": shape for i in range(len(self.rows)) for name, shape in shapes}


@dataclass(frozen=True)
class Attention:
    """DotProductAttention. Its input holds queries, keys and values side by side."""

    heads: int
    kv_heads: int
    channels: int
    mask: Mask = "causal"
    window: int | None = None
    """How many earlier keys a query sees."""
    layout: Literal["sbhd", "bshd"] = "sbhd"
    backend: Literal["default", "flash", "fused", "unfused"] = "default"

    @property
    def parts(self) -> dict[str, int]:
        keys = self.kv_heads * self.channels
        return {"query": self.out, "key": keys, "value": keys}

    @property
    def width(self) -> int:
        return sum(self.parts.values())

    @property
    def out(self) -> int:
        return self.heads * self.channels

    def parameters(self) -> Shapes:
        return {}


Attending = TransformerLayer | Attention
ModuleSpec = Norm | Linear | LayerNormLinear | LayerNormMLP | GroupedLinear | Attending


def label(spec: ModuleSpec) -> str:
    """Such as `Linear_256_384_bias=off`. Defaults are left out, so a new field changes no label."""
    parts = [type(spec).__name__]
    for field in fields(spec):
        value = getattr(spec, field.name)
        text = "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
        if value != field.default:
            parts.append(text if field.default is MISSING else f"{field.name}={text}")
    return "_".join(parts)


def _norm(prefix: str, width: int, kind: NormKind) -> Shapes:
    names = ("weight", "bias") if kind == "LayerNorm" else ("weight",)
    return {prefix + name: (width,) for name in names}


def _affine(prefix: str, width: int, out: int, bias: Bias) -> Shapes:
    weight: Shapes = {f"{prefix}weight": (out, width)}
    return weight if bias == "off" else weight | {f"{prefix}bias": (out,)}

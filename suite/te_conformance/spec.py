"""Plain descriptions of modules and precisions: the only thing references and targets share.

Parameters carry Transformer Engine's names, so one set of weights loads on every target.
"""

from dataclasses import dataclass
from typing import Literal

import torch

Format = Literal["E4M3", "E5M2"]
Operand = Literal["input", "weight", "gradient"]
Bias = Literal["on", "off", "returned"]
NormKind = Literal["LayerNorm", "RMSNorm"]
Mask = Literal["causal", "no_mask", "padding", "padding_causal"]
Shapes = dict[str, tuple[int, ...]]

OPERANDS: tuple[Operand, ...] = ("input", "weight", "gradient")
NORM_EPS = 1e-5
BLOCK_RECIPES = ("block_scaling", "mxfp8", "nvfp4")


@dataclass(frozen=True)
class Recipe:
    """How GEMM operands are quantized. Margin, history and algorithm are delayed scaling's."""

    scaling: Literal["delayed", "current", "block_scaling", "mxfp8", "nvfp4"]
    format: Literal["HYBRID", "E4M3", "E5M2"] = "HYBRID"
    margin: int = 0
    history: int = 16
    amax_algo: Literal["max", "most_recent"] = "max"
    attention: bool = False
    """Whether attention itself runs in FP8 too."""

    @property
    def in_blocks(self) -> bool:
        return self.scaling in BLOCK_RECIPES

    def format_of(self, operand: Operand) -> Format:
        if self.format == "HYBRID":
            return "E5M2" if operand == "gradient" else "E4M3"
        return self.format

    def __str__(self) -> str:
        if self.scaling == "nvfp4":  # Its format is that of the scales.
            return self.scaling
        unusual = {
            "attention": self.attention,
            f"margin{self.margin}": self.margin != Recipe.margin,
            f"history{self.history}": self.history != Recipe.history,
            self.amax_algo: self.amax_algo != Recipe.amax_algo,
        }
        return "_".join([self.scaling, self.format.lower(), *filter(unusual.get, unusual)])


@dataclass(frozen=True)
class Precision:
    """The dtype of parameters and activations, and the FP8 recipe of the GEMMs, if any."""

    dtype: torch.dtype
    recipe: Recipe | None = None

    def __str__(self) -> str:
        dtype = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[self.dtype]
        return f"{dtype}_{self.recipe}" if self.recipe else dtype


FP32 = Precision(torch.float32)
BF16 = Precision(torch.bfloat16)
FP16 = Precision(torch.float16)
DELAYED = Precision(torch.bfloat16, Recipe("delayed"))
CURRENT = Precision(torch.bfloat16, Recipe("current"))
BLOCK_SCALING = Precision(torch.bfloat16, Recipe("block_scaling", "E4M3"))
MXFP8 = Precision(torch.bfloat16, Recipe("mxfp8", "E4M3"))
NVFP4 = Precision(torch.bfloat16, Recipe("nvfp4", "E4M3"))
IN_BLOCKS = [BLOCK_SCALING, MXFP8, NVFP4]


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


def _norm(prefix: str, width: int, kind: NormKind) -> Shapes:
    names = ("weight", "bias") if kind == "LayerNorm" else ("weight",)
    return {prefix + name: (width,) for name in names}


def _affine(prefix: str, width: int, out: int, bias: Bias) -> Shapes:
    weight: Shapes = {f"{prefix}weight": (out, width)}
    return weight if bias == "off" else weight | {f"{prefix}bias": (out,)}

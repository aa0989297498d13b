"""TE's modules in plain PyTorch, with TE's parameter names and call signatures."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from te_conformance import spec as specs
from te_conformance.targets.scaled_mm import casts
from te_conformance.targets.scaled_mm.linear import Gemm, unquantized

Output = Tensor | tuple[Tensor, Tensor]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": partial(F.gelu, approximate="tanh"),
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "srelu": lambda x: F.relu(x).square(),
    "geglu": partial(F.gelu, approximate="tanh"),
    "reglu": F.relu,
    "swiglu": F.silu,
}


class _Module(nn.Module):
    """Owns the parameters that its spec names."""

    def __init__(self, spec: Any, shapes: specs.Shapes | None = None) -> None:
        super().__init__()
        self.spec = spec
        for name, shape in (shapes or spec.parameters()).items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape)))

    def normalize(self, x: Tensor, prefix: str = "layer_norm_") -> Tensor:
        gamma = getattr(self, f"{prefix}weight").float() + self.spec.zero_centered_gamma
        if self.spec.norm == "RMSNorm":
            return F.rms_norm(x.float(), gamma.shape, gamma, specs.NORM_EPS).to(x.dtype)
        beta = getattr(self, f"{prefix}bias").float()
        return F.layer_norm(x.float(), gamma.shape, gamma, beta, specs.NORM_EPS).to(x.dtype)

    def matrix(self, prefix: str) -> Tensor | casts.Fp8:
        weight = getattr(self, f"{prefix}weight")
        scale_inv = getattr(self, f"{prefix}weight_scale_inv", None)
        return weight if scale_inv is None else casts.Fp8(weight, scale_inv)

    def project(self, x: Tensor, prefix: str = "", last: bool = True) -> Any:
        gemm, bias = getattr(self, f"{prefix}gemm"), getattr(self, f"{prefix}bias", None)
        if last and self.spec.bias == "returned":
            return gemm(x, self.matrix(prefix), None), bias
        return gemm(x, self.matrix(prefix), bias)


class Norm(_Module):
    def forward(self, x: Tensor) -> Tensor:
        return self.normalize(x, prefix="")


class Linear(_Module):
    def __init__(self, spec: Any, shapes: specs.Shapes | None = None) -> None:
        super().__init__(spec, shapes)
        self.gemm = Gemm()

    def forward(self, x: Tensor) -> Output:
        return self.project(x)


class LayerNormLinear(Linear):
    def forward(self, x: Tensor) -> Output:
        return self.project(self.normalize(x))


class LayerNormMLP(_Module):
    def __init__(self, spec: specs.LayerNormMLP) -> None:
        super().__init__(spec)
        self.fc1_gemm, self.fc2_gemm = Gemm(), Gemm()

    def forward(self, x: Tensor) -> Output:
        hidden = self.project(self.normalize(x), "fc1_", last=False)
        activation = ACTIVATIONS[self.spec.activation]
        if self.spec.gated:
            gate, value = hidden.chunk(2, dim=-1)
            return self.project(activation(gate) * value, "fc2_")
        return self.project(activation(hidden), "fc2_")


class GroupedLinear(_Module):
    def __init__(self, spec: specs.GroupedLinear) -> None:
        super().__init__(spec)
        for i in range(len(spec.rows)):
            self.add_module(f"group{i}_gemm", Gemm())

    def forward(self, x: Tensor, m_splits: list[int]) -> Tensor:
        outputs = []
        for i, rows in enumerate(x.split(m_splits)):
            gemm = self.get_submodule(f"group{i}_gemm") if len(rows) else unquantized
            outputs.append(gemm(rows, getattr(self, f"weight{i}"), getattr(self, f"bias{i}", None)))
        return torch.cat(outputs)


class Attention(nn.Module):
    def __init__(self, spec: specs.Attention) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        spec = self.spec
        x = x if spec.layout == "bshd" else x.transpose(0, 1)
        heads = x.unflatten(-1, (-1, spec.channels)).transpose(1, 2)
        query, key, value = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        visible = self._visible(x, attention_mask)
        context = _attend(
            query,
            key,
            value,
            visible,
            is_causal=visible is None and spec.mask == "causal",
            enable_gqa=spec.kv_heads < spec.heads,
        )
        return context.permute((0, 2, 1, 3) if spec.layout == "bshd" else (2, 0, 1, 3)).flatten(2)

    def _visible(self, x: Tensor, padding: Tensor | None) -> Tensor | None:
        if padding is None and self.spec.window is None:
            return None
        visible = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device)
        if "causal" in self.spec.mask:
            visible = visible.tril()
        if self.spec.window is not None:
            visible = visible.triu(-self.spec.window)
        return visible if padding is None else visible & ~padding


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> Tensor:
    if query.device.type != "cpu" or query.dtype == torch.float32:
        return F.scaled_dot_product_attention(query, key, value, mask, **options)

    def in_fp32(*qkv: Tensor) -> Tensor:
        q, k, v = (t.float() for t in qkv)
        return F.scaled_dot_product_attention(q, k, v, mask, **options).to(query.dtype)

    # 16-bit attention is slow on most CPUs. Checkpointing avoids saving the FP32 copies.
    return checkpoint(in_fp32, query, key, value, use_reentrant=False, preserve_rng_state=False)


class _LayerNormQKV(Linear):
    """Three parameters, but one GEMM with one weight scale, as in TE."""

    PARTS = ("query_", "key_", "value_")

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.matrix(part) for part in self.PARTS]
        biases = [getattr(self, f"{part}bias", None) for part in self.PARTS]
        x = self.normalize(x)
        if isinstance(parts[0], casts.Fp8):  # Stored in FP8, each has a scale of its own.
            return torch.cat([self.gemm(x, *pair) for pair in zip(parts, biases, strict=True)], -1)
        return self.gemm(x, _joined(parts), _joined(biases) if self.spec.bias == "on" else None)


def _joined(parts: list[Any]) -> Tensor:
    return torch.cat(parts)


class _SelfAttention(nn.Module):
    def __init__(self, spec: specs.TransformerLayer) -> None:
        super().__init__()
        heads, channels = spec.heads, spec.width // spec.heads
        self.core = Attention(
            specs.Attention(heads, heads, channels, spec.mask, layout=spec.layout)
        )
        prefix = "self_attention.layernorm_qkv."
        shapes = {
            name.removeprefix(prefix): shape
            for name, shape in spec.parameters().items()
            if name.startswith(prefix)
        }
        self.layernorm_qkv = _LayerNormQKV(spec, shapes)
        self.proj = Linear(specs.Linear(spec.width, spec.width, spec.bias))

    def forward(self, x: Tensor, padding: Tensor | None) -> Tensor:
        return self.proj(self.core(self.layernorm_qkv(x), padding))


class TransformerLayer(nn.Module):
    def __init__(self, spec: specs.TransformerLayer) -> None:
        super().__init__()
        self.self_attention = _SelfAttention(spec)
        self.layernorm_mlp = LayerNormMLP(spec.mlp)

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        x = x + self.self_attention(x, attention_mask)
        return x + self.layernorm_mlp(x)


BY_SPEC: dict[type, Callable[[Any], nn.Module]] = {
    specs.Norm: Norm,
    specs.Linear: Linear,
    specs.LayerNormLinear: LayerNormLinear,
    specs.LayerNormMLP: LayerNormMLP,
    specs.GroupedLinear: GroupedLinear,
    specs.Attention: Attention,
    specs.TransformerLayer: TransformerLayer,
}


def store_in_fp8(root: nn.Module, recipe: specs.Recipe) -> None:
    """Replaces each weight matrix with its FP8 cast, for inference."""
    format = recipe.format_of("weight")
    for module in root.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.dim() == 2:
                fp8 = casts.cast(weight, format, casts.current_scale(casts.amax_of(weight), format))
                setattr(module, name, nn.Parameter(fp8.data, requires_grad=False))
                module.register_buffer(f"{name}_scale_inv", fp8.scale_inv)

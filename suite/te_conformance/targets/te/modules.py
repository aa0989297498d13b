"""TE's modules from their specs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest import mock

from torch import Tensor, nn

from te_conformance import spec as specs
from te_conformance.targets.base import Unavailable

_BACKENDS = ("flash", "fused", "unfused")


def construct(spec: specs.ModuleSpec, **options: object) -> nn.Module:
    te = import_module("transformer_engine.pytorch")
    if isinstance(spec, specs.Attention):
        return _Attention(te, spec)
    if isinstance(spec, specs.Norm):
        options["dtype"] = options.pop("params_dtype")
        options["zero_centered_gamma"] = spec.zero_centered_gamma
        return getattr(te, spec.norm)(spec.width, eps=specs.NORM_EPS, **options)
    options["bias"] = spec.bias != "off"
    if spec.bias == "returned":
        options["return_bias"] = True
    if not isinstance(spec, specs.Linear | specs.GroupedLinear):
        options |= {"normalization": spec.norm, "zero_centered_gamma": spec.zero_centered_gamma}
    match spec:
        case specs.Linear():
            return te.Linear(spec.width, spec.out, **options)
        case specs.GroupedLinear():
            return te.GroupedLinear(len(spec.rows), spec.width, spec.out, **options)
        case specs.LayerNormLinear():
            return te.LayerNormLinear(spec.width, spec.out, **options)
        case specs.LayerNormMLP():
            return te.LayerNormMLP(spec.width, spec.ffn, activation=spec.activation, **options)
        case specs.TransformerLayer():
            options = {"self_attn_mask_type": spec.mask, "attn_input_format": spec.layout} | options
            return te.TransformerLayer(
                spec.width,
                spec.ffn,
                spec.heads,
                activation=spec.activation,
                hidden_dropout=0.0,
                attention_dropout=0.0,
                **options,
            )


@contextmanager
def attention_backend(backend: str) -> Iterator[None]:
    """Switches the other backends off, or none for `default`."""
    te = import_module("transformer_engine.pytorch")
    # TE keeps its choice of backend, and ALiBi's slopes, in the module that defines the class.
    home = import_module(te.DotProductAttention.__module__)
    choice = home._attention_backends
    off = {f"NVTE_{n.upper()}_ATTN": "0" for n in _BACKENDS if backend not in (n, "default")}
    choice["backend_selection_requires_update"] = True
    try:
        with mock.patch.dict(os.environ, off), mock.patch.dict(home._alibi_cache):
            yield
    except ValueError as error:
        if "No dot product attention" not in str(error):
            raise
        raise Unavailable(f"{backend} attention for this case") from error
    finally:
        choice["backend_selection_requires_update"] = True


class _Attention(nn.Module):
    def __init__(self, te: Any, spec: specs.Attention) -> None:
        super().__init__()
        self.spec = spec
        self.core = te.DotProductAttention(
            spec.heads,
            spec.channels,
            num_gqa_groups=spec.kv_heads,
            attn_mask_type=spec.mask,
            window_size=None if spec.window is None else (spec.window, 0),
            qkv_format=spec.layout,
        )

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        parts = x.split(list(self.spec.parts.values()), -1)
        qkv = (part.unflatten(-1, (-1, self.spec.channels)).contiguous() for part in parts)
        with attention_backend(self.spec.backend):
            return self.core(*qkv, attention_mask=attention_mask)

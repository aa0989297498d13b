"""Builds TE's module for a layer."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from typing import Any

from torch import Tensor, nn

from te_conformance.spec import Attention
from te_conformance.spec.layers import Layer, layer_of
from te_conformance.spec.options import NORMS
from te_conformance.spec.te_names import constructor_arguments
from te_conformance.targets.base import Missing
from te_conformance.targets.te.attention import attention_backend


def build(layer: Layer, **options: object) -> Any:
    """`options` are further arguments, or other values, in that module's own spelling."""
    kind = getattr(import_module("transformer_engine.pytorch"), layer.kind)
    arguments = constructor_arguments(layer.kind, layer.init) | options
    if layer.kind not in NORMS:  # The norms take some of theirs as **kwargs.
        require_arguments(layer.kind, kind.__init__, arguments)
    return kind(**arguments)


@cache
def parameters_of(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def require_arguments(
    label: str, function: Callable[..., object], arguments: Mapping[str, object]
) -> None:
    for name in sorted(arguments.keys() - parameters_of(function).keys()):
        raise Missing(f"{label}({name})")


class AttentionOfOneInput(nn.Module):
    """Its input holds queries, keys and values side by side."""

    def __init__(self, spec: Attention) -> None:
        super().__init__()
        self.spec, self.core = spec, build(layer_of(spec))

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        parts = x.split(list(self.spec.parts.values()), -1)
        qkv = (part.unflatten(-1, (-1, self.spec.channels)).contiguous() for part in parts)
        with attention_backend(self.spec.backend):
            return self.core(*qkv, attention_mask=attention_mask)

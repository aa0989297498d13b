"""The one description of a module, from which TE's is built and its reference computed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from te_conformance.spec import modules as specs


@dataclass(frozen=True)
class Layer:
    """Arguments are TE's, spelled as in `MultiheadAttention` where modules differ."""

    kind: str
    """Such as `LayerNormMLP` or `ops.Linear`."""
    init: Mapping[str, Any]
    call: Mapping[str, Any] = field(default_factory=dict)


def layer_of(spec: specs.ModuleSpec) -> Layer:
    init: dict[str, Any]
    if isinstance(spec, specs.Attention):
        init = {"num_attention_heads": spec.heads, "num_gqa_groups": spec.kv_heads}
        init |= {"kv_channels": spec.channels, "attn_mask_type": spec.mask}
        init |= {} if spec.window is None else {"window_size": (spec.window, 0)}
        return Layer("DotProductAttention", init | {"qkv_format": spec.layout})
    init = {}
    if not isinstance(spec, specs.Linear | specs.GroupedLinear):
        init |= {"normalization": spec.norm, "zero_centered_gamma": spec.zero_centered_gamma}
    if isinstance(spec, specs.Norm):
        return Layer(spec.norm, init | {"normalized_shape": spec.width, "eps": specs.NORM_EPS})
    init |= {"bias": spec.bias != "off"} | (
        {"return_bias": True} if spec.bias == "returned" else {}
    )
    if isinstance(spec, specs.LayerNormMLP | specs.TransformerLayer):
        init |= {"hidden_size": spec.width, "ffn_hidden_size": spec.ffn}
        init |= {"activation": spec.activation}
    else:
        init |= {"in_features": spec.width, "out_features": spec.out}
    if isinstance(spec, specs.TransformerLayer):
        init |= {"num_attention_heads": spec.heads, "hidden_dropout": 0.0, "attention_dropout": 0.0}
        init |= {"attn_mask_type": spec.mask, "qkv_format": spec.layout}
    if isinstance(spec, specs.GroupedLinear):
        init["num_gemms"] = len(spec.rows)
        return Layer("GroupedLinear", init, {"m_splits": list(spec.rows)})
    return Layer(type(spec).__name__, init)

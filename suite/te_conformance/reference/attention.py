"""Attention, one sequence at a time, so that no layout or padding enters the formula."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from te_conformance.reference import rope
from te_conformance.reference.arithmetic import Exact
from te_conformance.reference.modules import Formulas
from te_conformance.spec import TransformerLayer
from te_conformance.spec.attention import Call, Core, Rotation


@dataclass(frozen=True)
class AttentionFormula:
    core: Core
    call: Call
    hidden: Tensor | None = None
    """[query, key], true where an arbitrary mask hides the key."""
    kept: Tensor | None = None
    """[token, head, key], true where dropout kept the weight."""

    def __call__(self, arithmetic: Exact, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each is [token, head, channel]. The output of a padding token is zero."""
        output = query.new_zeros(*query.shape[:2], value.shape[2])
        for own, seen in zip(self.call.queries.sequences, self.call.keys.sequences, strict=True):
            weights = self._weights(arithmetic, query[own], key[seen])
            if self.kept is not None:
                kept = self.kept[own, :, : weights.shape[-1]].transpose(0, 1)
                weights = arithmetic.store(weights * kept / (1 - self.core.attention_dropout))
            mixed = arithmetic.matmul(weights, self._for_each_head(value[seen]))
            output[own] = arithmetic.store(mixed).transpose(0, 1)
        return output

    def _for_each_head(self, x: Tensor) -> Tensor:
        return x.transpose(0, 1)[torch.arange(self.core.heads) * x.shape[1] // self.core.heads]

    def _weights(self, arithmetic: Exact, query: Tensor, key: Tensor) -> Tensor:
        """[head, query, key]"""
        core, call, store = self.core, self.call, arithmetic.store
        products = arithmetic.matmul(query.transpose(0, 1), self._for_each_head(key).mT)
        scores = store(products * (core.softmax_scale or core.channels**-0.5))
        if core.softcap:
            scores = store(store(store(scores / core.softcap).tanh()) * core.softcap)
        age = torch.arange(len(query))[:, None] - torch.arange(len(key))
        if "bottom_right" in call.mask:
            age += len(key) - len(query)
        if call.alibi:  # The slopes of a number of heads that is a power of two.
            slopes = 2 ** (-8 * torch.arange(1, core.heads + 1, dtype=torch.float64) / core.heads)
            scores = store(scores - slopes[:, None, None] * age.abs())
        hidden = (age < 0) & ("causal" in call.mask) if self.hidden is None else self.hidden
        if call.window:
            hidden = hidden | (age > call.window[0]) | (-age > call.window[1])
        powers = scores.masked_fill(hidden, -math.inf).exp()
        return store(powers / (powers.sum(-1, keepdim=True) + (core.softmax_type == "off-by-one")))


def layer(
    formulas: Formulas,
    spec: TransformerLayer,
    attend: AttentionFormula,
    rotation: Rotation,
    x: Tensor,
) -> Tensor:
    """A TransformerLayer with grouped queries and rotary positions. `x` is [token, width]."""
    name, core, store = "self_attention.layernorm_qkv.", attend.core, formulas.arithmetic.store
    normed = formulas.norm(spec, name + "layer_norm_", x)
    heads = formulas.linear(name, normed, ("query_", "key_", "value_")).unflatten(
        -1, (-1, core.channels)
    )
    query, key, value = heads.split([core.heads, core.kv_heads, core.kv_heads], 1)
    by = rope.angles(rotation.table)[rope.positions(rotation)]
    query, key = (store(rope.rotate(store(t), by, False)) for t in (query, key))
    context = attend(formulas.arithmetic, query, key, value).flatten(1)
    x = store(x + formulas.linear("self_attention.proj.", context))
    return store(x + formulas.mlp(spec.mlp, "layernorm_mlp.", x))

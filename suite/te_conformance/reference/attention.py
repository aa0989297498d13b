"""The reference for attention: softmax(QK)V, and that for each sequence of a batch."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from te_conformance.reference.arithmetic import Exact
from te_conformance.spec.attention import Call, Core

_LARGEST_SCORE = 700.0  # Whose exponential float64 holds.


def attend(
    arithmetic: Exact,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    hidden: Tensor,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    sink: Tensor | float = 0.0,
    dropout: Tensor | None = None,
) -> Tensor:
    """Each is [..., head, position, channel]. Neighbouring query heads may share a key.

    `hidden` is true where a query may not see a key. `sink` is added to the softmax's denominator,
    and `dropout` multiplies its result.
    """
    store, matmul = arithmetic.store, arithmetic.matmul
    key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = store(matmul(query, key.mT) * (scale or query.shape[-1] ** -0.5))
    if softcap:
        scores = store(store(store(scores / softcap).tanh()) * softcap)
    if bias is not None:
        scores = store(scores + bias)
    scores = scores.masked_fill(hidden, -math.inf)
    # Large scores would overflow even float64. The padding gives a query without keys a maximum.
    shift = torch.nn.functional.pad(scores.detach(), (0, 1), value=-_LARGEST_SCORE).amax(-1, True)
    powers = (scores - shift).exp()
    weights = store(powers / (powers.sum(-1, True) + sink * (-shift).exp()))
    return store(matmul(weights if dropout is None else store(weights * dropout), value))


def ages(queries: int, keys: int) -> Tensor:
    """[query, key]: how many positions the key lies before the query."""
    return torch.arange(queries, dtype=torch.float64)[:, None] - torch.arange(keys)


@dataclass(frozen=True)
class AttentionFormula:
    """One sequence at a time, so that no layout or padding enters the formula."""

    core: Core
    call: Call
    hidden: Tensor | None = None
    """[query, key], true where an arbitrary mask hides the key."""
    kept: Tensor | None = None
    """[token, head, key], true where dropout kept the weight."""

    def __call__(self, arithmetic: Exact, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each is [token, head, channel]. The output of a padding token is zero."""
        core, call = self.core, self.call
        output = query.new_zeros(*query.shape[:2], value.shape[2])
        # The slopes of a number of heads that is a power of two.
        slopes = 2 ** (-8 * torch.arange(1, core.heads + 1, dtype=torch.float64) / core.heads)
        for own, seen in zip(call.queries.sequences, call.keys.sequences, strict=True):
            queries, keys = len(query[own]), len(key[seen])
            age = ages(queries, keys) + (keys - queries) * ("bottom_right" in call.mask)
            hidden = (age < 0) & ("causal" in call.mask) if self.hidden is None else self.hidden
            if call.window:
                hidden = hidden | (age > call.window[0]) | (-age > call.window[1])
            kept = None if self.kept is None else self.kept[own, :, :keys].transpose(0, 1)
            output[own] = attend(
                arithmetic,
                *(t.transpose(0, 1) for t in (query[own], key[seen], value[seen])),
                hidden=hidden,
                scale=core.softmax_scale,
                softcap=core.softcap,
                bias=-slopes[:, None, None] * age.abs() if call.alibi else None,
                sink=float(core.softmax_type == "off-by-one"),
                dropout=None if kept is None else kept.double() / (1 - core.attention_dropout),
            ).transpose(0, 1)
        return output

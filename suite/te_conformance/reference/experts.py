"""A mixture of experts: which tokens go to which expert, and how their results return."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from te_conformance.reference.modules import Formulas
from te_conformance.spec.experts import Router

_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda x: (x - x.logsumexp(-1, keepdim=True)).exp(),
    "sigmoid": lambda x: F.logsigmoid(x).exp(),
    "sqrtsoftplus": lambda x: torch.logaddexp(x, torch.zeros_like(x)).sqrt(),
}
_WIDEST_BLOCK = 128


def choose(router: Router, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The routing map, and the margin of each token's top-k choice relative to its best score."""
    scores = logits if router.ranks_logits else _SCORES[router.function](logits)
    scores = scores if bias is None else scores + bias
    if not router.groups:
        return _best(scores, router.topk)
    groups, kept = router.groups
    merits = scores.unflatten(-1, (groups, -1)).topk(router.topk // kept).values.sum(-1)
    allowed, group_lead = _best(merits, kept)
    allowed = allowed.repeat_interleave(router.experts // groups, -1)
    routed, lead = _best(scores.where(allowed, -math.inf), router.topk)
    return routed, lead.minimum(group_lead)


def _best(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    ordered = F.pad(scores, (0, 1), value=-math.inf).sort(descending=True).values
    last, runner_up = ordered[..., count - 1], ordered[..., count]
    return scores >= last[..., None], (last - runner_up) / scores.nan_to_num(0, 0, 0).abs().amax(-1)


def probabilities(router: Router, logits: Tensor, routed: Tensor) -> Tensor:
    """The weight of each chosen expert. A bias affects only the choice."""
    weights = _SCORES[router.function](logits) * routed
    if router.ranks_logits or (router.function != "softmax" and router.topk > 1):
        weights = weights / weights.sum(-1, keepdim=True)
    return weights * (router.factor or 1)


def shares(router: Router, logits: Tensor) -> Tensor:
    """Each token's distribution over all experts, which the auxiliary loss balances."""
    return F.normalize(_SCORES[router.function](logits), p=1, dim=-1, eps=0)


def auxiliary_loss(router: Router, shares: Tensor, counts: Tensor, tokens: int) -> Tensor:
    """The Switch Transformer's load-balancing loss, which is 1 when experts are evenly loaded."""
    return router.experts * (counts / (tokens * router.topk)) @ (shares.sum(0) / tokens)


def padded(rows: Tensor, multiple: int) -> Tensor:
    return torch.cat([rows, rows.new_zeros(-len(rows) % multiple, *rows.shape[1:])])


def permute(x: Tensor, routed: Tensor, multiple: int = 1) -> Tensor:
    """Groups the tokens by expert, in order, and zero-pads each group to a multiple."""
    return torch.cat([padded(x[taken], multiple) for taken in routed.T])


def permute_probabilities(probs: Tensor, routed: Tensor, multiple: int = 1) -> Tensor:
    columns = zip(probs.T, routed.T, strict=True)
    return torch.cat([padded(column[taken], multiple) for column, taken in columns])


def unpermute(rows: Tensor, routed: Tensor, multiple: int = 1) -> Tensor:
    """The sum of each token's rows."""
    owners = permute(torch.arange(len(routed)) + 1, routed, multiple)  # Padding has owner 0.
    return rows.new_zeros(len(routed) + 1, rows.shape[1]).index_add(0, owners, rows)[1:]


def mixture(formulas: Formulas, x: Tensor, probs: Tensor, routed: Tensor) -> Tensor:
    """The weighted sum over linear experts, computed without permuting the tokens."""
    store, terms = formulas.arithmetic.store, []
    for expert, taken in enumerate(routed.T):
        # An expert's operands are cast apart from the others', and in blocks of its own tokens.
        own = formulas.group(expert, padded(store(x[taken]), _WIDEST_BLOCK))[: int(taken.sum())]
        dense = own.new_zeros(len(x), own.shape[1]).index_put((taken,), own)
        terms.append(store(dense * probs[:, expert, None]))
    return torch.stack(terms).sum(0)

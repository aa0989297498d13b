"""TE's fused router and its auxiliary loss, on seeded logits."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from te_conformance.judge.experts import judge_auxiliary, judge_choice, judge_scores
from te_conformance.judge.measure import Measure
from te_conformance.reference import experts as reference
from te_conformance.spec.experts import Router
from te_conformance.targets.base import Parts
from te_conformance.workloads.modules.functions import Tensors, differentiate, transposed

COEFFICIENT = 0.01


@dataclass(frozen=True)
class Routing:
    label: str
    router: Router
    tokens: tuple[int, ...] = (131,)
    bias: float = 0.0
    """The size of the bias on each expert's score."""
    scale: float = 1.5
    offset: float = 0.0
    strided: bool = False
    """Whether the incoming gradient is a transposed view."""

    def __str__(self) -> str:
        return self.label


def route(
    target: Parts, router: Router, logits: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The probabilities and the routing map."""
    fused = target.part("fused_topk_with_score_function")
    choice = (router.topk, router.pre_softmax, *(router.groups or (None, None)))
    probs, routed = fused(logits, *choice, router.factor, router.function, bias)
    return probs, routed.view(logits.shape)


def compare_router(target: Parts, case: Routing, dtype: torch.dtype, seed: int) -> list[Measure]:
    router, (logits, incoming, bias) = case.router, _draw(case, dtype, seed)

    def fused(logits: Tensor) -> Tensors:
        on_device = None if bias is None else bias.to(target.device)
        return dict(zip(("scores", "map"), route(target, router, logits, on_device), strict=True))

    got = differentiate(fused, {"logits": logits.to(target.device)}, {"scores": incoming})
    exact = differentiate(
        lambda logits: {"scores": reference.probabilities(router, logits, got["map"])},
        {"logits": logits.double()},
        {"scores": incoming},
    )
    return _judge(router, got, exact, logits, incoming, bias)


def compare_shares(target: Parts, case: Routing, dtype: torch.dtype, seed: int) -> list[Measure]:
    """The auxiliary loss has scores and a choice of its own, without groups or a bias."""
    router, (logits, incoming, _) = case.router, _draw(case, dtype, seed)
    compute = target.part("fused_compute_score_for_moe_aux_loss")

    def fused(logits: Tensor) -> Tensors:
        routed, scores = compute(logits, router.topk, router.function)
        return {"scores": scores.view(logits.shape), "map": routed.view(logits.shape)}

    got = differentiate(fused, {"logits": logits.to(target.device)}, {"scores": incoming})
    exact = differentiate(
        lambda logits: {"scores": reference.shares(router, logits)},
        {"logits": logits.double()},
        {"scores": incoming},
    )
    return _judge(replace(router, groups=None, pre_softmax=True), got, exact, logits, incoming)


def compare_auxiliary_loss(
    target: Parts, case: Routing, counts_type: torch.dtype, dtype: torch.dtype, seed: int
) -> list[Measure]:
    """With a batch axis, each sequence has experts of its own, as in DeepSeek's sequence loss."""
    router, logits = case.router, _draw(case, dtype, seed)[0].double()
    shares = reference.shares(router, logits).flatten(1).to(dtype)
    counts = reference.choose(router, logits, None)[0].flatten(1).sum(0)
    tokens = 2 * len(logits)  # As if another rank had the other half.
    loss = target.part("fused_moe_aux_loss")
    given = (counts.to(target.device, counts_type), tokens, router.experts, router.topk)
    incoming = {"loss": torch.tensor(3.0)}
    got = differentiate(
        lambda shares: {"loss": loss(shares, *given, COEFFICIENT)},
        {"shares": shares.to(target.device)},
        incoming,
    )
    exact = differentiate(
        lambda shares: {
            "loss": COEFFICIENT * reference.auxiliary_loss(router, shares, counts.double(), tokens)
        },
        {"shares": shares.double()},
        incoming,
    )
    return [judge_auxiliary(name, got[name], exact[name]) for name in exact]


def _draw(case: Routing, dtype: torch.dtype, seed: int) -> tuple[Tensor, Tensor, Tensor | None]:
    generator, experts = torch.Generator().manual_seed(seed), case.router.experts
    logits, incoming = torch.randn(2, *case.tokens, experts, generator=generator)
    bias = torch.randn(experts, generator=generator) * case.bias if case.bias else None
    incoming = transposed(incoming) if case.strided else incoming
    return (logits * case.scale + case.offset).to(dtype), incoming.to(dtype), bias


def _judge(
    router: Router,
    got: Tensors,
    exact: Tensors,
    logits: Tensor,
    incoming: Tensor,
    bias: Tensor | None = None,
) -> list[Measure]:
    choice, dtype = reference.choose(router, logits.double(), bias), logits.dtype
    largest = exact["scores"].amax(-1, keepdim=True)
    sizes = {
        "scores": largest * (exact["scores"] != 0),
        "grad(logits)": largest * incoming.abs().amax(-1, keepdim=True),
    }
    return judge_choice(got["map"], *choice, router.topk, dtype) + [
        judge_scores(name, got[name], exact[name], size, dtype) for name, size in sizes.items()
    ]

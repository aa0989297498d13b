"""Router, permute, pad, GroupedLinear, unpad and unpermute in a row, as Megatron calls them."""

import torch
from torch import Tensor, nn

from te_conformance.judge.gemm import shrinkage
from te_conformance.judge.measure import Measure
from te_conformance.judge.statistically import judge_tensor
from te_conformance.reference import experts as reference
from te_conformance.reference.arithmetic import Exact, Ideal
from te_conformance.reference.modules import Formulas
from te_conformance.spec import GroupedLinear, Precision
from te_conformance.spec.experts import Router, Way
from te_conformance.targets.base import Parts
from te_conformance.workloads.experts import permuting, routing
from te_conformance.workloads.modules import problems
from te_conformance.workloads.modules.functions import Tensors, differentiate, moved
from te_conformance.workloads.modules.problems import Data

ROUTER = Router(4, 2, "sigmoid", factor=2.5)
LIKING = (1.5, -20.0, 0.0, 0.0)
"""Added to the logits: one expert gets most tokens, and one gets none."""
EXPERTS = GroupedLinear(128, 128, rows=(0,) * ROUTER.experts, bias="off")
MULTIPLE = 128
"""Suits every recipe."""


def compare(target: Parts, way: Way, tokens: int, precision: Precision, seed: int) -> list[Measure]:
    problem = problems.draw(EXPERTS, precision.dtype, (tokens,), Data(), seed)
    logits = torch.randn(tokens, ROUTER.experts, generator=torch.Generator().manual_seed(seed + 1))
    inputs = {"input": problem.x, "logits": logits + torch.tensor(LIKING)}
    routed = reference.choose(ROUTER, inputs["logits"].double(), None)[0]
    incoming, experts = {"output": problem.dy}, target.build(EXPERTS, problem.weights)

    def on_te(input: Tensor, logits: Tensor) -> Tensors:
        with target.autocast(precision.recipe):
            return {"output": _layer(target, way, experts, input, logits)}

    def solve(arithmetic: Exact) -> Tensors:
        def formula(input: Tensor, logits: Tensor, **weights: Tensor) -> Tensors:
            probs = reference.probabilities(ROUTER, logits, routed)
            return {
                "output": reference.mixture(Formulas(weights, arithmetic), input, probs, routed)
            }

        results = differentiate(formula, moved(inputs | problem.weights, torch.float64), incoming)
        return {name: arithmetic.store(result) for name, result in results.items()}

    delayed = precision.recipe is not None and precision.recipe.scaling == "delayed"
    for _ in range(1 + delayed):  # Delayed scales adapt to the batch in one step.
        experts.zero_grad()
        got = differentiate(on_te, moved(inputs, target.device), incoming)
    got |= {f"grad({name})": p.grad for name, p in experts.named_parameters() if p.grad is not None}
    exact, ideal, in_fp8 = solve(Exact()), solve(Ideal(precision)), precision.recipe is not None
    drift = shrinkage(EXPERTS.width, fast=True) * in_fp8
    measures = [
        measure
        for name in exact
        for measure in judge_tensor(name, got[name], exact[name], ideal[name], in_fp8, drift)
    ]
    # A token's row of that gradient has one degree of freedom: too few for a statistic.
    return [m for m in measures if m.subject != "grad(logits), local error ratio"]


def _layer(target: Parts, way: Way, experts: nn.Module, x: Tensor, logits: Tensor) -> Tensor:
    """The two plain ways go with a router in torch, so that releases without TE's take them too."""
    fused = way in ("with_probs", "with_padding")
    probs, routed = routing.route(target, ROUTER, logits) if fused else _route_in_torch(logits)
    sent = permuting.send(target, way, x, probs, routed, MULTIPLE)
    counts = routed.sum(0).tolist()
    if way == "with_padding":
        results = experts(sent.rows, [count + -count % MULTIPLE for count in counts])
    else:  # The recipe decides how far these pad.
        pad, unpad = (target.part(name)(len(counts)) for name in ("Fp8Padding", "Fp8Unpadding"))
        results = unpad(experts(*pad(sent.rows, counts)), counts)
    if sent.probs is None:
        return sent.unpermute(results, probs)
    return sent.unpermute((results * sent.probs[:, None]).to(results.dtype), None)


def _route_in_torch(logits: Tensor) -> tuple[Tensor, Tensor]:
    scores, chosen = logits.sigmoid().topk(ROUTER.topk)
    scores = scores / scores.sum(-1, keepdim=True) * (ROUTER.factor or 1)
    probs = torch.zeros_like(logits).scatter(1, chosen, scores)
    return probs, probs > 0

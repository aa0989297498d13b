"""TE's fused router chooses and weighs experts as the plain formulas do."""

import pytest
import torch

from te_conformance.checks.marks import uses
from te_conformance.judge.measure import Expectations
from te_conformance.spec import BF16, FP32, Precision
from te_conformance.spec.experts import Router
from te_conformance.targets.base import Parts
from te_conformance.workloads.experts import routing
from te_conformance.workloads.experts.routing import Routing

pytestmark = [pytest.mark.te, pytest.mark.fp8, pytest.mark.numerics, uses(Parts)]

DEEPSEEK = Routing("deepseek_v3", Router(256, 8, "sigmoid", groups=(8, 4), factor=2.5), bias=0.05)
MIXTRAL = Routing("mixtral", Router(8, 2))
SEQUENCES = Routing("sequences", Router(33, 4, "sigmoid"), tokens=(67, 3))
MANY_TOKENS = Routing("many_tokens", Router(128, 8), tokens=(4099,))
SCORES = [
    MIXTRAL,
    SEQUENCES,
    MANY_TOKENS,
    Routing("sigmoid_top1", Router(16, 1, "sigmoid", factor=1.5)),
    Routing("softmax_top1", Router(16, 1, pre_softmax=True)),
    Routing("sqrtsoftplus", Router(48, 6, "sqrtsoftplus", factor=1.5), bias=0.1),
    Routing("many_chosen", Router(512, 22, "sigmoid")),
    Routing("all_chosen", Router(3, 3)),
    Routing("negative", Router(8, 2), offset=-120),
    Routing("large", Router(40, 4), scale=30),
    Routing("ties", Router(64, 6), scale=0),
    Routing("one_token", Router(8, 2, "sigmoid"), tokens=(1,)),
    Routing("strided", Router(8, 2, "sigmoid"), strided=True),
]
CHOICES = [
    Routing("deepseek_v2", Router(160, 6, pre_softmax=True, groups=(8, 3), factor=16)),
    Routing("groups_of_logits", Router(24, 4, groups=(4, 2), factor=0.5), offset=-3),
    Routing("one_group", Router(12, 2, "sigmoid", groups=(3, 1)), bias=0.1),
    Routing("pre_softmax", Router(60, 4, pre_softmax=True)),
]
PRECISIONS = [FP32, pytest.param(BF16, marks=pytest.mark.full)]


def at_full(*cases: Routing) -> list[object]:
    return [pytest.param(case, marks=pytest.mark.full) for case in cases]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("case", [DEEPSEEK, *at_full(*SCORES, *CHOICES)])
def test_the_router_chooses_and_weighs_experts(
    target: Parts, case: Routing, precision: Precision, seed: int, expect: Expectations
) -> None:
    expect(*routing.compare_router(target, case, precision.dtype, seed))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("case", [DEEPSEEK, *at_full(*SCORES)])
def test_scores_for_the_auxiliary_loss_are_a_distribution(
    target: Parts, case: Routing, precision: Precision, seed: int, expect: Expectations
) -> None:
    expect(*routing.compare_shares(target, case, precision.dtype, seed))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("counts", ["int64", pytest.param("int32", marks=pytest.mark.full)])
@pytest.mark.parametrize("case", [DEEPSEEK, *at_full(MIXTRAL, SEQUENCES, MANY_TOKENS)])
def test_the_auxiliary_loss_is_exact_but_for_rounding(
    target: Parts, case: Routing, counts: str, precision: Precision, seed: int, expect: Expectations
) -> None:
    counts_type = getattr(torch, counts)
    expect(*routing.compare_auxiliary_loss(target, case, counts_type, precision.dtype, seed))

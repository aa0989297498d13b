"""Activation recomputation (checkpointing) does not change results or scales."""

import pytest
from torch import Tensor

from te_conformance.judge.exactly import all_equal
from te_conformance.judge.measure import Expectations
from te_conformance.spec import CURRENT, DELAYED, Precision
from te_conformance.targets.base import Recompute
from te_conformance.workloads.training_stack import StackBuilder

pytestmark = [
    pytest.mark.state,
    pytest.mark.te,
    pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "hooks"]),
    pytest.mark.parametrize("precision", [DELAYED, CURRENT]),
]

STEPS = range(5)
WHY = "the second forward pass repeats the first, with the scales that the first one had"


def test_recompute_inside_autocast_changes_nothing(
    target: Recompute,
    new_stack: StackBuilder,
    precision: Precision,
    reentrant: bool,
    expect: Expectations,
) -> None:
    wanted, stack = new_stack().train(STEPS), new_stack()

    def forward(x: Tensor) -> Tensor:
        with target.autocast(precision.recipe):
            return target.recompute(
                stack.model[2:], target.recompute(stack.model[:2], x, reentrant), reentrant
            )

    expect(*all_equal(stack.train(STEPS, forward), wanted, WHY))


def test_recompute_around_autocast_changes_nothing(
    target: Recompute,
    new_stack: StackBuilder,
    precision: Precision,
    reentrant: bool,
    expect: Expectations,
) -> None:
    wanted, stack = new_stack().train(STEPS), new_stack()
    got = stack.train(STEPS, lambda x: target.recompute(stack.forward, x, reentrant))
    expect(*all_equal(got, wanted, WHY))

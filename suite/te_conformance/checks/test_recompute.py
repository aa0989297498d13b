"""Recomputing activations saves memory and changes nothing else."""

import pytest
from torch import Tensor

from te_conformance.judge.exactly import all_equal
from te_conformance.judge.measure import Expectations
from te_conformance.spec import CURRENT, DELAYED, Precision
from te_conformance.targets.te import TeTarget
from te_conformance.workloads.rig import Rigs

pytestmark = [
    pytest.mark.state,
    pytest.mark.te,
    pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "hooks"]),
    pytest.mark.parametrize("precision", [DELAYED, CURRENT]),
]

STEPS = range(5)
WHY = "the second forward pass repeats the first, with the scales that the first one had"


def test_recompute_inside_autocast_changes_nothing(
    target: TeTarget, new_rig: Rigs, precision: Precision, reentrant: bool, expect: Expectations
) -> None:
    wanted, rig = new_rig().train(STEPS), new_rig()

    def forward(x: Tensor) -> Tensor:
        with target.autocast(precision.recipe):
            return target.recompute(
                rig.model[2:], target.recompute(rig.model[:2], x, reentrant), reentrant
            )

    expect(*all_equal(rig.train(STEPS, forward), wanted, WHY))


def test_recompute_around_autocast_changes_nothing(
    target: TeTarget, new_rig: Rigs, precision: Precision, reentrant: bool, expect: Expectations
) -> None:
    wanted, rig = new_rig().train(STEPS), new_rig()
    got = rig.train(STEPS, lambda x: target.recompute(rig.forward, x, reentrant))
    expect(*all_equal(got, wanted, WHY))

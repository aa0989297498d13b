"""Training resumed from a checkpoint matches uninterrupted training bit for bit."""

import pytest

from te_conformance.checks.marks import uses
from te_conformance.judge.exactly import all_equal
from te_conformance.judge.measure import Expectations, Measure
from te_conformance.spec import BF16, CURRENT, DELAYED, Linear, Precision
from te_conformance.workloads.modules.network import NetworkBuilder

pytestmark = [pytest.mark.state, pytest.mark.fp8, uses(Linear)]


@pytest.mark.parametrize("precision", [BF16, DELAYED, CURRENT])
@pytest.mark.parametrize("used", [False, True], ids=["into_a_new_model", "into_a_used_model"])
def test_resumed_training_equals_uninterrupted(
    new_network: NetworkBuilder, precision: Precision, used: bool, expect: Expectations
) -> None:
    uninterrupted = new_network()
    uninterrupted.train(range(3))
    saved, wanted = uninterrupted.save(), uninterrupted.train(range(3, 6))
    resumed = new_network()
    resumed.train([6] * used)
    resumed.load(saved)
    expect(*all_equal(resumed.train(range(3, 6)), wanted, "a checkpoint holds all the state"))


@pytest.mark.parametrize("precision", [DELAYED])
@pytest.mark.parametrize("evaluated", [False, True], ids=["after_training", "after_a_bf16_pass"])
def test_scales_and_history_survive_a_checkpoint(
    new_network: NetworkBuilder, precision: Precision, evaluated: bool, expect: Expectations
) -> None:
    trained = new_network()
    trained.train(range(4))
    wanted = trained.scales()
    expect(Measure("scales and histories", len(wanted), "FP8 has run", low=1, best=len(wanted)))
    if evaluated:
        trained.evaluate(0, trained.through_parts)
    saved, loaded = trained.save(), new_network()
    loaded.load(saved)
    expect(*all_equal(loaded.scales(), wanted, "a checkpoint holds the scales and their history"))

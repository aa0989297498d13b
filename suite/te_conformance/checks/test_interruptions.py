"""Evaluation, calibration, precision changes and skipped layers do not disturb training."""

from dataclasses import replace

import pytest
import torch

from te_conformance.checks.marks import uses
from te_conformance.judge.exactly import all_equal, equal
from te_conformance.judge.measure import Expectations
from te_conformance.reference import scaling
from te_conformance.reference.formats import E4M3
from te_conformance.spec import BF16, CURRENT, DELAYED, Linear, Precision
from te_conformance.targets.base import Calibration, Target
from te_conformance.workloads.modules.network import NetworkBuilder, SmallNetwork, Trace

pytestmark = [pytest.mark.state, uses(Linear)]

LOUD = 6
"""The batch with the largest values."""


@pytest.mark.parametrize("precision", [DELAYED, CURRENT])
@pytest.mark.parametrize("steps", [1, 2], ids=["next_step", "later_steps"])
def test_evaluation_does_not_change_training(
    new_network: NetworkBuilder, precision: Precision, steps: int, expect: Expectations
) -> None:
    def last_step(evaluations: int) -> Trace:
        network = new_network()
        network.train(range(2))
        for _ in range(evaluations):
            network.evaluate(LOUD)
        return [network.step(2 + index) for index in range(steps)][-1]

    expect(*all_equal(last_step(2), last_step(0), "a pass under no_grad is not a training step"))


@pytest.mark.parametrize("precision", [DELAYED, CURRENT])
def test_evaluation_runs_in_fp8_on_the_newest_weights(
    new_network: NetworkBuilder, precision: Precision, expect: Expectations
) -> None:
    network = new_network()
    for index in range(3):
        evaluated = network.evaluate(index)
        why = "without dropout, evaluation computes what the next training step does"
        expect(equal("output", evaluated, network.step(index)["output"], why))


@pytest.mark.parametrize("precision", [DELAYED, CURRENT])
def test_layers_that_sit_out_steps_come_back_unchanged(
    target: Target,
    new_network: NetworkBuilder,
    precision: Precision,
    seed: int,
    expect: Expectations,
) -> None:
    def after(idle_steps: int) -> Trace:
        network, busy = new_network(), SmallNetwork(target, precision, seed + 1)
        network.train(range(2))
        busy.train(range(idle_steps))
        return network.step(2)

    expect(*all_equal(after(4), after(0), "a layer that did not run keeps its state"))


@pytest.mark.te
@pytest.mark.parametrize("precision", [DELAYED])
def test_calibration_does_not_quantize(
    target: Calibration, new_network: NetworkBuilder, precision: Precision, expect: Expectations
) -> None:
    assert precision.recipe
    network = new_network()
    linear, x = network.model[0], network.batch(0).x
    with target.calibrating(precision.recipe):
        calibrated = linear(x)
    expect(equal("output", calibrated, linear(x), "calibration runs in high precision"))


@pytest.mark.te
@pytest.mark.parametrize("precision", [DELAYED])
def test_calibration_records_amax(
    target: Calibration, new_network: NetworkBuilder, precision: Precision, expect: Expectations
) -> None:
    assert precision.recipe
    network = new_network()
    linear, x = network.model[0], network.batch(0).x
    with target.calibrating(precision.recipe):
        linear(x)
    recorded = target.scaling_state(linear)["input"].history.max()
    why = "TE documents calibration as collecting amax while FP8 is off"
    expect(equal("recorded amax", recorded, torch.tensor(scaling.amax(x)), why))


@pytest.mark.parametrize("precision", [DELAYED])
def test_a_new_margin_takes_effect(
    new_network: NetworkBuilder, precision: Precision, expect: Expectations
) -> None:
    assert precision.recipe
    network = new_network()
    network.step(0)
    network.precision = replace(precision, recipe=replace(precision.recipe, margin=3))
    network.step(LOUD)
    wanted = scaling.scale_for(scaling.amax(network.batch(LOUD).x), E4M3, margin=3)
    why = "the recipe of a step decides its scale update"
    expect(equal("input scale", network.scales()["0.input scale"], torch.tensor(wanted), why))


@pytest.mark.parametrize("precision", [DELAYED])
@pytest.mark.parametrize(
    "between",
    [
        pytest.param(BF16, id="after_bf16"),
        pytest.param(CURRENT, id="after_current", marks=uses("current")),
    ],
)
@pytest.mark.filterwarnings("ignore:Recipe type changed")
def test_delayed_scales_move_again_after_another_precision(
    new_network: NetworkBuilder, precision: Precision, between: Precision, expect: Expectations
) -> None:
    network = new_network()
    for index, now in [(0, precision), (1, between), (LOUD, precision)]:
        network.precision = now
        network.step(index)
    wanted = scaling.scale_for(scaling.amax(network.batch(LOUD).x), E4M3)
    why = "whether the history was kept or reset, this step's amax is its largest"
    expect(equal("input scale", network.scales()["0.input scale"], torch.tensor(wanted), why))

"""The layers of the user's own model, at their own sizes. They exist only with `--model`."""

from collections.abc import Callable
from dataclasses import replace

import pytest

from te_conformance.checks.fitting import if_it_fits
from te_conformance.checks.marks import uses
from te_conformance.checks.rows import Grid
from te_conformance.judge.measure import Expectations
from te_conformance.spec.grid import Row
from te_conformance.spec.models import NamedRow, Sized
from te_conformance.spec.options import OPTIONS
from te_conformance.store.results import Evidence
from te_conformance.targets.base import Configurable, Parts, Target
from te_conformance.timing.models import LayerPass
from te_conformance.timing.workloads import Workload
from te_conformance.workloads.modules.model_layers import judge_gemms, judge_layer
from te_conformance.workloads.savings import footprints

pytestmark = [pytest.mark.model, pytest.mark.fp8]


@pytest.mark.numerics
def test_a_models_gemm_is_right_in_every_tile(
    target: Target, model_gemm: Sized, seed: int, expect: Expectations
) -> None:
    with if_it_fits(model_gemm):
        expect(*judge_gemms(target, model_gemm, seed))


@pytest.mark.numerics
def test_a_models_layer_errs_as_the_ideal_one_does(
    target: Target, model_layer: Sized, seed: int, expect: Expectations
) -> None:
    with if_it_fits(model_layer):
        expect(*judge_layer(target, model_layer, seed))


@pytest.mark.grid
@pytest.mark.te
@pytest.mark.filterwarnings("ignore")
@uses(Configurable)
def test_a_models_options_change_nothing_they_should_not(
    request: pytest.FixtureRequest, grid: Grid, model_row: Row
) -> None:
    # The rows of `full` add uses that the job does not have, and that TE is free to refuse.
    grid(model_row, of_a_job=not request.node.get_closest_marker("full"))


@pytest.mark.state
@pytest.mark.te
@pytest.mark.filterwarnings("ignore")
@uses(Parts)
def test_a_models_layer_frees_its_activations(
    target: Parts, model_memory: NamedRow, evidence: Evidence, expect: Expectations
) -> None:
    """It also gives the report the layer's bytes, and those of its twin in BF16."""
    own = model_memory.row
    twin: Row = replace(own, recipe="bf16")
    twin = twin.only(name for name in own.plain.options if twin.admits(OPTIONS[name]))
    for row in dict.fromkeys([twin, own]):
        held = footprints.of_a_row(target, row)
        evidence.memory.append(footprints.recorded(model_memory.name, row, held))
    expect(*footprints.judge_leftovers(held))


@pytest.mark.benchmark
def test_a_models_layer_speed(
    target: Target, timed: Callable[[Workload], None], model_pass: Sized
) -> None:
    with if_it_fits(model_pass):
        timed(LayerPass.of(model_pass))

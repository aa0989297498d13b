"""The layers of the user's own model, at their own sizes. They exist only with `--model`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pytest
import torch

from te_conformance.checks.marks import uses
from te_conformance.checks.rows import Grid
from te_conformance.judge.measure import Expectations
from te_conformance.spec.grid import Row
from te_conformance.spec.models import Sized
from te_conformance.targets.base import Configurable, Target
from te_conformance.timing.models import LayerPass
from te_conformance.timing.workloads import Workload
from te_conformance.workloads.model_layers import judge_gemms, judge_layer

pytestmark = [pytest.mark.model, pytest.mark.fp8]


@contextmanager
def if_it_runs(target: Target, layer: Sized) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        pytest.skip(f"{layer.name} is too big for this device's free memory")
    except Exception as error:
        if isinstance(target, Configurable) and target.is_refusal(error):
            pytest.skip(f"TE refuses {layer.name}: {error}")
        raise


@pytest.mark.numerics
def test_a_models_gemm_is_right_in_every_tile(
    target: Target, model_gemm: Sized, seed: int, expect: Expectations
) -> None:
    with if_it_runs(target, model_gemm):
        expect(*judge_gemms(target, model_gemm, seed))


@pytest.mark.numerics
def test_a_models_layer_errs_as_the_ideal_one_does(
    target: Target, model_layer: Sized, seed: int, expect: Expectations
) -> None:
    with if_it_runs(target, model_layer):
        expect(*judge_layer(target, model_layer, seed))


@pytest.mark.grid
@pytest.mark.te
@pytest.mark.filterwarnings("ignore")
@uses(Configurable)
def test_a_models_options_change_nothing_they_should_not(grid: Grid, model_row: Row) -> None:
    grid(model_row)


@pytest.mark.benchmark
def test_a_models_layer_speed(
    target: Target, timed: Callable[[Workload], None], model_pass: Sized
) -> None:
    with if_it_runs(target, model_pass):
        timed(LayerPass.of(model_pass))

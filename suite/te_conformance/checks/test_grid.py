"""Options and ways of calling change nothing that they should not. `spec/options.py` lists them."""

from importlib.util import find_spec

import pytest

from te_conformance.checks.marks import uses
from te_conformance.checks.rows import Grid
from te_conformance.spec import CURRENT, DELAYED, Precision
from te_conformance.spec.grid import Row, committed
from te_conformance.targets.base import Configurable

pytestmark = [
    pytest.mark.te,
    pytest.mark.fp8,
    uses(Configurable),
    pytest.mark.filterwarnings("ignore"),
]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "row" in metafunc.fixturenames:
        levels = dict.fromkeys(metafunc.config.option.row, "quick")
        if not levels and find_spec("transformer_engine"):  # Without TE they would only be dropped.
            levels = committed()
        marks = {"quick": [], "full": [pytest.mark.full]}
        rows = [pytest.param(row, marks=marks[level]) for row, level in levels.items()]
        metafunc.parametrize("row", rows)


@pytest.mark.grid
def test_grid(grid: Grid, row: Row) -> None:
    grid(row)


# Rows that have names of their own, because stored results know them by these.


def check(grid: Grid, precision: Precision, *options: str) -> None:
    assert precision.recipe
    modules = ("Linear", "LayerNormLinear", "LayerNormMLP")
    grid(*(Row(m, precision.recipe.scaling).only(options) for m in modules), results_only=True)


def each(**options: list[str]) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("options", options.values(), ids=list(options))


per_tensor = pytest.mark.parametrize("precision", [DELAYED, CURRENT])
either_kind = each(reentrant=[], hooks=["use_reentrant:False"])


@pytest.mark.state
@per_tensor
@either_kind
def test_recompute_inside_autocast_changes_nothing(
    grid: Grid, precision: Precision, options: list[str]
) -> None:
    check(grid, precision, "checkpoint", *options)


@pytest.mark.state
@per_tensor
@either_kind
def test_recompute_around_autocast_changes_nothing(
    grid: Grid, precision: Precision, options: list[str]
) -> None:
    check(grid, precision, "checkpoint:around_autocast", *options)


@pytest.mark.state
@pytest.mark.parametrize("precision", [CURRENT])
@each(
    in_order=[],
    after_evaluation=["no_grad"],
    recomputed_forwards_first=["checkpoint", "forwards_first"],
)
def test_cached_weights_equal_freshly_cast_ones(
    grid: Grid, precision: Precision, options: list[str]
) -> None:
    check(grid, precision, "is_first_microbatch", *options)


@pytest.mark.state
@per_tensor
def test_a_checkpoint_loads_into_fp8_weights(grid: Grid, precision: Precision) -> None:
    check(grid, precision, "quantized_model_init:on_resume")


@pytest.mark.state
@each(one_microbatch=[], two_microbatches=["microbatches"])
@per_tensor
def test_cuda_graphs_equal_eager(grid: Grid, precision: Precision, options: list[str]) -> None:
    check(grid, precision, "make_graphed_callables", *options)

"""Options and ways of calling change nothing that they should not. `spec/options.py` lists them."""

import pytest

from te_conformance.checks.marks import uses
from te_conformance.checks.rows import Grid
from te_conformance.spec import CURRENT, DELAYED, Precision
from te_conformance.spec.grid import Row, committed
from te_conformance.spec.options import MODULES
from te_conformance.targets.base import Configurable

pytestmark = [
    pytest.mark.te,
    pytest.mark.fp8,
    uses(Configurable),
    pytest.mark.filterwarnings("ignore"),
]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "row" in metafunc.fixturenames:
        levels = dict.fromkeys(metafunc.config.option.row, "quick") or committed()
        marks = {"quick": [], "full": [pytest.mark.full]}
        rows = [pytest.param(row, marks=marks[level]) for row, level in levels.items()]
        metafunc.parametrize("row", rows)


@pytest.mark.grid
def test_grid(grid: Grid, row: Row) -> None:
    grid(row)


# Rows that have names of their own, because stored results know them by these.


def rows(precision: Precision, *options: str | bool) -> list[Row]:
    assert precision.recipe
    chosen = [option for option in options if isinstance(option, str)]
    return [Row(module, precision.recipe.scaling).only(chosen) for module in MODULES[:3]]


per_tensor = pytest.mark.parametrize("precision", [DELAYED, CURRENT])
either_kind = pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "hooks"])


@pytest.mark.state
@per_tensor
@either_kind
def test_recompute_inside_autocast_changes_nothing(
    grid: Grid, precision: Precision, reentrant: bool
) -> None:
    grid(*rows(precision, "checkpoint", reentrant or "use_reentrant:False"))


@pytest.mark.state
@per_tensor
@either_kind
def test_recompute_around_autocast_changes_nothing(
    grid: Grid, precision: Precision, reentrant: bool
) -> None:
    grid(*rows(precision, "checkpoint:around_autocast", reentrant or "use_reentrant:False"))


@pytest.mark.state
@pytest.mark.parametrize("precision", [CURRENT])
@pytest.mark.parametrize(
    "schedule",
    [
        pytest.param([], id="in_order"),
        pytest.param(["no_grad"], id="after_evaluation"),
        pytest.param(["checkpoint", "forwards_first"], id="recomputed_forwards_first"),
    ],
)
def test_cached_weights_equal_freshly_cast_ones(
    grid: Grid, precision: Precision, schedule: list[str]
) -> None:
    grid(*rows(precision, "is_first_microbatch", *schedule))


@pytest.mark.state
@per_tensor
def test_a_checkpoint_loads_into_fp8_weights(grid: Grid, precision: Precision) -> None:
    grid(*rows(precision, "quantized_model_init:on_resume"))


@pytest.mark.state
@pytest.mark.parametrize(
    "microbatches", [False, "microbatches"], ids=["one_microbatch", "two_microbatches"]
)
@per_tensor
def test_cuda_graphs_equal_eager(
    grid: Grid, precision: Precision, microbatches: str | bool
) -> None:
    grid(*rows(precision, "make_graphed_callables", microbatches))

"""Fixtures that several files of checks share."""

import math
from collections.abc import Callable

import pytest

from te_conformance.checks.rows import Grid
from te_conformance.judge.measure import Expectations
from te_conformance.judge.training import largest_value
from te_conformance.spec import Precision
from te_conformance.store.known_issues import Issue
from te_conformance.store.results import Evidence, Operand, Training
from te_conformance.targets.base import Configurable, Target
from te_conformance.workloads.gpt import GPT, Size
from te_conformance.workloads.grid_search import Search
from te_conformance.workloads.training import SEED, Run, Trained, train
from te_conformance.workloads.training_stack import StackBuilder


@pytest.fixture(scope="session")
def runs() -> dict[tuple[str, Size, Precision], Run]:
    return {}


@pytest.fixture
def trained(
    target: Target,
    runs: dict[tuple[str, Size, Precision], Run],
    progress: Callable[[str], None],
    evidence: Evidence,
) -> Trained:
    """Trains each model once, however many checks judge it."""

    def run(size: Size, precision: Precision) -> Run:
        key = (target.name, size, precision)
        if key not in runs:
            runs[key] = train(GPT(target, size, precision, SEED), progress)
            evidence.training.append(_curves(runs[key], size, precision))
            target.reset()
        return runs[key]

    return run


@pytest.fixture
def new_stack(target: Target, precision: Precision, seed: int) -> StackBuilder:
    return StackBuilder(target, precision, seed)


@pytest.fixture(scope="session")
def searches() -> dict[str, Search]:
    return {}


@pytest.fixture
def grid(
    target: Configurable,
    searches: dict[str, Search],
    known_issues: list[Issue],
    seed: int,
    expect: Expectations,
) -> Grid:
    """One search serves all rows, so that each smaller row runs only once."""
    return Grid(searches.setdefault(target.name, Search(target, seed, known_issues)), expect)


def _curves(run: Run, size: Size, precision: Precision) -> Training:
    def brief(values: list[float]) -> list[float | None]:
        return [float(f"{value:.4g}") if math.isfinite(value) else None for value in values]

    operands = {
        name: Operand(
            scales=brief(run.scales[name].tolist()),
            amaxes=brief(run.amaxes[name].tolist()),
            saturated_steps=int((peaks > largest_value(name, precision.recipe)).sum()),
        )
        for name, peaks in run.peaks.items()
        if precision.recipe
    }
    losses = brief(run.losses)
    return Training(size=size.name, precision=str(precision), losses=losses, operands=operands)

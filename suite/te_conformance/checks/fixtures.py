"""Fixtures that several files of checks share."""

from collections.abc import Callable

import pytest

from te_conformance.spec import Precision
from te_conformance.targets.base import Target
from te_conformance.workloads.gpt import GPT, Size
from te_conformance.workloads.rig import Rigs
from te_conformance.workloads.training import SEED, Run, Trained, train


@pytest.fixture(scope="session")
def runs() -> dict[tuple[str, Size, Precision], Run]:
    return {}


@pytest.fixture
def trained(
    target: Target, runs: dict[tuple[str, Size, Precision], Run], progress: Callable[[str], None]
) -> Trained:
    """Trains each model once, however many checks judge it."""

    def run(size: Size, precision: Precision) -> Run:
        key = (target.name, size, precision)
        if key not in runs:
            runs[key] = train(GPT(target, size, precision, SEED), progress)
            target.reset()
        return runs[key]

    return run


@pytest.fixture
def new_rig(target: Target, precision: Precision, seed: int) -> Rigs:
    return Rigs(target, precision, seed)

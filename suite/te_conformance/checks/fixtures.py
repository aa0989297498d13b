"""Fixtures that several files of checks share."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import pytest

from te_conformance.checks.compiling import skip_without_a_compiler
from te_conformance.checks.rows import Grid
from te_conformance.judge.measure import Expectations
from te_conformance.judge.training import largest_value
from te_conformance.known_issues.excuses import Excuses
from te_conformance.machine.description import Machine
from te_conformance.spec import Precision
from te_conformance.store.results import Evidence, Operand, Training
from te_conformance.store.unsupported import Unsupported
from te_conformance.targets.base import Parts, Target
from te_conformance.workloads.distributed.ranks import Ranks
from te_conformance.workloads.grid.search import Search
from te_conformance.workloads.language.gpt import GPT, Size
from te_conformance.workloads.language.megatron import (
    TRAINED,
    MegatronGPT,
    MegatronTrainer,
    Setup,
    TrainedAs,
)
from te_conformance.workloads.language.training import SEED, Run, Trained, Trainer, train
from te_conformance.workloads.modules.network import NetworkBuilder
from te_conformance.workloads.update.master_weights import one_rank

TrainOnce = Callable[[Size, Precision | Setup, Callable[[], Trainer]], Run]


@pytest.fixture(scope="session")
def runs() -> dict[tuple[str, Size, Precision | Setup], Run]:
    return {}


@pytest.fixture
def train_once(
    target: Target,
    runs: dict[tuple[str, Size, Precision | Setup], Run],
    progress: Callable[[str], None],
    evidence: Evidence,
) -> TrainOnce:
    """Trains each model once, however many checks judge it."""

    def run(size: Size, how: Precision | Setup, new_trainer: Callable[[], Trainer]) -> Run:
        key = (target.name, size, how)
        if key not in runs:
            trainer = new_trainer()
            runs[key] = train(trainer, progress)
            evidence.training.append(_curves(runs[key], size, trainer.model.precision, str(how)))
            target.reset()
        return runs[key]

    return run


@pytest.fixture
def trained(target: Target, train_once: TrainOnce) -> Trained:
    return lambda size, precision: train_once(
        size, precision, lambda: Trainer(GPT(target, size, precision, SEED))
    )


@pytest.fixture
def trained_as(target: Parts, machine: Machine, train_once: TrainOnce) -> TrainedAs:
    size = replace(TRAINED, triton=not machine.simulated)
    return lambda setup: train_once(
        size, setup, lambda: MegatronTrainer(MegatronGPT(target, size, setup, SEED))
    )


@pytest.fixture
def megatron_ready(machine: Machine) -> Iterator[None]:
    """Megatron's step needs Triton's kernels and a process group."""
    skip_without_a_compiler(machine)
    with one_rank():
        yield


@pytest.fixture
def new_network(target: Target, precision: Precision, seed: int) -> NetworkBuilder:
    return NetworkBuilder(target, precision, seed)


@pytest.fixture(scope="session")
def searches() -> dict[str, Search]:
    return {}


@pytest.fixture
def grid(
    target: Parts,
    searches: dict[str, Search],
    excuses: Excuses,
    unsupported: Unsupported,
    seed: int,
    expect: Expectations,
    evidence: Evidence,
) -> Grid:
    """One search serves all rows, so that each smaller row runs only once."""
    search = searches.setdefault(target.name, Search(target, seed, excuses, unsupported))
    return Grid(search, expect, evidence)


@pytest.fixture(scope="module")
def ranks(machine: Machine, plugins: list[str]) -> Iterator[Ranks]:
    gpu = machine.gpu
    # In exclusive-process mode, no rank can open the GPU that pytest holds.
    started = Ranks("cuda" if gpu else "cpu", plugins, first_gpu=int(bool(gpu and gpu.exclusive)))
    yield started
    started.close()


def _curves(run: Run, size: Size, precision: Precision, label: str) -> Training:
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
    return Training(size=size.name, precision=label, losses=losses, operands=operands)

"""The `timed` fixture: measures a workload, hands the samples to pytest-benchmark, and judges."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch

from te_conformance import processes
from te_conformance.judge.measure import Expectations
from te_conformance.plugin.baselines import BASELINES
from te_conformance.plugin.session import CONTEXT
from te_conformance.store.results import Evidence
from te_conformance.store.timings import TimingResult
from te_conformance.targets.base import Target
from te_conformance.timing import saved_runs
from te_conformance.timing.measuring import measure, run_once
from te_conformance.timing.verdict import CannotTell
from te_conformance.timing.workloads import Workload

FRESH_PROCESS_SECONDS = 600


class ReplayClock:
    """pytest-benchmark never synchronises a GPU, so it is shown our samples as passing time."""

    def __init__(self) -> None:
        self.now = 0.0

    def read(self) -> float:
        return self.now

    def replay(self, benchmark: Any, samples: list[float]) -> None:
        remaining = iter(samples)

        def advance() -> None:
            self.now += next(remaining, 0.0)

        benchmark.pedantic(advance, rounds=len(samples))


CLOCK = ReplayClock()


def pytest_itemcollected(item: pytest.Item) -> None:
    if "timed" in getattr(item, "fixturenames", ()):
        group = getattr(item, "originalname", "").removeprefix("test_")
        item.add_marker(pytest.mark.benchmark(timer=CLOCK.read, group=group), append=False)


@pytest.fixture
def timed(
    request: pytest.FixtureRequest,
    benchmark: Any,
    target: Target,
    seed: int,
    expect: Expectations,
    evidence: Evidence,
) -> Callable[[Workload], None]:
    config = request.config
    machine, baselines = config.stash[CONTEXT].machine, config.stash[BASELINES]

    def run(workload: Workload) -> None:
        __tracebackhide__ = True
        if benchmark.disabled or (machine.simulated and not machine.gpu):
            run_once(workload, target, seed)
            why = "TE is simulated" if machine.simulated else "timing is disabled"
            pytest.skip(f"ran once, untimed: {why}")
        # The process that asked for this one still holds the GPU.
        own_processes = 2 if config.option.remeasure_into else 1
        first = measure(workload, target, machine, seed, own_processes)
        result, measures = first.result, first.plausibility()
        if machine.simulated:
            expect(*measures)
            pytest.skip("ran, and its times were discarded: this GPU is simulated")
        CLOCK.replay(benchmark, first.samples)
        if config.option.remeasure_into:
            config.option.remeasure_into.write_text(result.model_dump_json())
        if baselines.comparison:
            exclusive = machine.gpu is not None and machine.gpu.exclusive
            result, against_baseline = baselines.comparison.judge(
                result,
                again=lambda: measure(workload, target, machine, seed).result,
                afresh=None if exclusive else lambda: _in_a_fresh_process(request.node, target),
            )
            measures += against_baseline
        baselines.results.append(result)
        evidence.timings.append(result)
        benchmark.extra_info.update(saved_runs.extra_info(result, machine.model))
        expect(*measures)

    return run


def _in_a_fresh_process(item: pytest.Item, target: Target) -> TimingResult:
    config, option = item.config, item.config.option
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as scratch:
        into = Path(scratch, "result.json")
        command = [
            *(sys.executable, "-m", "pytest", f"{item.path}::{item.name}", "-q", "--tb=line"),
            *(f"--config-file={config.inipath}", f"--rootdir={config.rootpath}", "-oaddopts="),
            *(f"-p{plugin}" for plugin in [*option.plugins, "no:cacheprovider"]),
            *(f"--target={target.name}", f"--level={option.level}", f"--seed={option.seed}"),
            *(["--cpu"] * option.cpu + ["--noconftest"] * option.noconftest),
            *(f"--model={path}" for path in option.model),
            f"--remeasure-into={into}",
        ]
        environment = processes.same_imports() | {"PYTEST_ADDOPTS": ""}
        child = processes.run(command, FRESH_PROCESS_SECONDS, environment)
        if child.status is None:
            raise CannotTell("a fresh process did not finish")
        if not into.exists():
            print(child.output)
            raise CannotTell(f"a fresh process ended with status {child.status}")
        return TimingResult.model_validate_json(into.read_text())

"""The `timed` fixture: measures a workload, hands the samples to pytest-benchmark, and judges."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch

from te_conformance import processes
from te_conformance.judge.measure import Expectations, Measure
from te_conformance.plugin.baselines import BASELINES
from te_conformance.plugin.session import CONTEXT
from te_conformance.store.baselines import Entry, Run
from te_conformance.store.results import Evidence
from te_conformance.store.timings import TimingResult
from te_conformance.targets.base import Target
from te_conformance.timing import verdict as timing
from te_conformance.timing.measuring import Measurement, measure, run_once
from te_conformance.timing.workloads import Workload

FRESH_PROCESS_SECONDS = 600
# The peak comes from the highest clock that NVML reports, which is rounded.
MOST_OF_PEAK = 1.05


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
        processes = 2 if config.option.remeasure_into else 1
        first = measure(workload, target, machine, seed, processes)
        if machine.simulated:
            expect(*_plausibility(first))
            pytest.skip("ran, and its times were discarded: this GPU is simulated")
        result, baseline = first.result, baselines.entries.get(first.result.key)
        CLOCK.replay(benchmark, first.samples)
        if config.option.remeasure_into:
            config.option.remeasure_into.write_text(result.model_dump_json())
        measures = _plausibility(first)
        if baselines.comparing:
            exclusive = machine.gpu is not None and machine.gpu.exclusive
            verdict = timing.judge(
                baseline,
                result.entry,
                result.disturbance,
                again=lambda: _undisturbed(measure(workload, target, machine, seed).result),
                afresh=None if exclusive else lambda: _in_a_fresh_process(request.node, target),
                threshold=baselines.threshold,
                step=result.is_step,
            )
            update = {"verdict": verdict.word, "cause": verdict.cause, "ratio": verdict.ratio}
            result = result.model_copy(update=update)
            if baseline and verdict.word != "no baseline":
                measures += _against(baseline, result.entry, verdict)
            elif baselines.required and not baselines.predates(result):
                why = verdict.cause or "--require baseline; --save-baseline adds it"
                measures.append(Measure("baselines for this benchmark", 0, why, low=1, best=1))
        baselines.results.append(result)
        evidence.timings.append(result)
        benchmark.extra_info.update(result.model_dump(mode="json"))
        expect(*measures)

    return run


def _plausibility(measurement: Measurement) -> list[Measure]:
    output, share = measurement.output, measurement.result.share_of_peak
    wrong = output.numel() if not output.any() else int((~output.isfinite()).sum())
    why = "a timing counts only if the work was done"
    measures = [Measure("results that are not finite, or all zero", wrong, why, high=0)]
    if share:
        why = "no card computes faster than its tensor cores; the kernel or the timer skipped work"
        measures.append(Measure("share of the card's dense peak", share, why, high=MOST_OF_PEAK))
    return measures


def _against(baseline: Entry, now: Entry, verdict: timing.Verdict) -> list[Measure]:
    changed = timing.changed_stack(baseline, now)
    where = f"changed since the baseline: {changed or 'nothing that is recorded'}"
    measures = [
        Measure(
            "peak memory in MiB",
            now.peak_memory_bytes / 2**20,
            why=f"the same work should need at most {timing.MEMORY_GROWTH:.0%} more than it did",
            high=timing.memory_limit(baseline) / 2**20,
            best=baseline.peak_memory_bytes / 2**20,
            where=where,
        )
    ]
    if verdict.word == "slower":
        assert verdict.ratio is not None
        subject = f"slower: time over the baseline's {baseline.median_ms:.4g} ms"
        why = f"beyond it a slowdown is both large and significant; this one was {verdict.cause}"
        measures.append(
            Measure(subject, verdict.ratio, why, high=verdict.limit, best=1, where=where)
        )
    return measures


def _undisturbed(result: TimingResult) -> Run:
    if result.disturbance:
        raise timing.CannotTell(result.disturbance)
    return result.entry.runs[0]


def _in_a_fresh_process(item: pytest.Item, target: Target) -> Run:
    config, option = item.config, item.config.option
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as scratch:
        into = Path(scratch, "result.json")
        command = [
            *(sys.executable, "-m", "pytest", f"{item.path}::{item.name}", "-q", "--tb=line"),
            *(f"--config-file={config.inipath}", f"--rootdir={config.rootpath}"),
            *(f"-p{plugin}" for plugin in [*option.plugins, "no:cacheprovider"]),
            *(f"--target={target.name}", f"--level={option.level}", f"--seed={option.seed}"),
            *(["--cpu"] * option.cpu + ["--noconftest"] * option.noconftest),
            f"--remeasure-into={into}",
        ]
        environment = processes.same_imports() | {"PYTEST_ADDOPTS": ""}
        child = processes.run(command, FRESH_PROCESS_SECONDS, environment)
        if child.status is None:
            raise timing.CannotTell("a fresh process did not finish")
        if not into.exists():
            print(child.output)
            raise timing.CannotTell(f"a fresh process ended with status {child.status}")
        return _undisturbed(TimingResult.model_validate_json(into.read_text()))

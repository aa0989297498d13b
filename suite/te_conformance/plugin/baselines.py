"""Loads the baseline before anything is timed, and sums up and saves when the run ends."""

from pathlib import Path
from typing import Any

import pytest
from pytest_benchmark.utils import PercentageRegressionCheck

from te_conformance.plugin.session import CONTEXT, NOTES, PROBLEMS, runs_nothing
from te_conformance.store import baselines
from te_conformance.store.files import BadFile
from te_conformance.store.timings import TimingResult
from te_conformance.timing import saved_runs, saving
from te_conformance.timing.comparison import Comparison

BASELINES = pytest.StashKey["Baselines"]()


def pytest_configure(config: pytest.Config) -> None:
    if CONTEXT in config.stash:
        try:
            config.stash[BASELINES] = Baselines(config)
        except BadFile as error:
            raise pytest.UsageError(f"unusable baseline {error}") from error
        config.pluginmanager.register(config.stash[BASELINES])


class OnlyForOtherTests(PercentageRegressionCheck):  # type: ignore[misc]
    """For our benchmarks, the same percentage is the threshold of our own rule."""

    def fails(self, current: Any, compared: Any) -> str | None:
        return None if saved_runs.is_ours(current.extra_info) else super().fails(current, compared)


class Baselines:
    def __init__(self, config: pytest.Config) -> None:
        option = config.option
        self.config, self.machine = config, config.stash[CONTEXT].machine
        self.required = "baseline" in option.require
        self.run_id = (
            option.benchmark_compare if isinstance(option.benchmark_compare, str) else None
        )
        self.comparing = bool(option.benchmark_compare) or self.required
        self.saving = option.save_baseline or option.extend_baseline
        self.results: list[TimingResult] = []
        self.destination = baselines.folders(option.baselines)[0] / f"{self.machine.model}.json"
        self._refuse_traps()

        self.options = self._options_to_repeat()
        self.threshold = self._take_threshold()
        self.comparison = self._from_baseline_file() if self.comparing and not self.run_id else None
        if self.saving and (refusal := saving.why_unwritable(self.destination)):
            raise pytest.UsageError(f"cannot save a baseline: {refusal}; use --baselines=DIR")

    def pytest_sessionstart(self) -> None:
        """By now pytest-benchmark has loaded the run that `--benchmark-compare=ID` names."""
        if self.run_id:
            runs = self.config._benchmarksession.compared_mapping  # type: ignore[attr-defined]
            benchmarks = (benchmark for run in runs.values() for benchmark in run.values())
            try:
                entries = saved_runs.entries(benchmarks, self.machine.model)
            except ValueError as error:
                raise pytest.UsageError(f"--benchmark-compare={self.run_id}: {error}") from error
            source = ", ".join(map(str, runs))
            self.comparison = Comparison(entries, source, self.required, self.threshold)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if runs_nothing(self.config):
            return
        notes, problems = self.config.stash[NOTES], self.config.stash[PROBLEMS]
        # pytest-benchmark would raise for these, after the report is written.
        regressions = self.config._benchmarksession.performance_regressions  # type: ignore[attr-defined]
        problems += [f"--benchmark-compare-fail: {name}: {how}" for name, how in regressions]
        regressions.clear()
        if self.comparison:
            targets = self.config.stash[CONTEXT].targets
            gaps = self.comparison.gaps(self.results, targets)
            notes += self.comparison.summary(self.results)
            notes += self.comparison.notices(self.results, targets) + gaps
            problems += ["--require baseline is not met"] * bool(gaps and self.required)
        elif self.results and not self.saving:
            notes.append("speed: measured, not judged (--benchmark-compare does that)")
        if self.saving:
            option = self.config.option
            passed = session.exitstatus == pytest.ExitCode.OK
            refusal = saving.why_unfit(self.results, passed) or saving.save(
                self.destination,
                self.machine.device,
                self.results,
                option.baseline_note,
                option.extend_baseline,
            )
            if refusal:
                problems.append(f"baseline not saved: {refusal}")
            else:
                notes.append(f"baseline: saved {len(self.results)} timings in {self.destination}")

    def _refuse_traps(self) -> None:
        """Each of these would otherwise end green without having compared or saved anything."""
        option, args = self.config.option, self.config.invocation_params.args
        run_id, site = option.benchmark_compare, option.baselines
        untimed = option.benchmark_disable and not option.benchmark_enable
        untimed = untimed or option.benchmark_skip or getattr(option, "dist", "no") != "no"
        traps = {
            "nothing is timed under pytest-xdist, --benchmark-disable or --benchmark-skip, so "
            "nothing can be compared or saved": untimed
            and (run_id or self.required or self.saving),
            "a simulated run has no timings to compare or save": self.machine.simulated
            and (self.comparing or self.saving),
            f"--benchmark-compare took the path {run_id} for a run id; put the path first": (
                isinstance(run_id, str)
                and (Path(run_id).is_dir() or run_id.partition("::")[0].endswith(".py"))
            ),
            "--benchmark-compare-fail needs --benchmark-compare": option.benchmark_compare_fail
            and not (run_id or self.required),
            "--benchmark-compare-fail is given twice, and only the last would count": (
                sum(str(arg).startswith("--benchmark-compare-fail") for arg in args) > 1
            ),
            f"--baselines={site} is not a folder": site and not self.saving and not site.is_dir(),
        }
        for message, applies in traps.items():
            if applies:
                raise pytest.UsageError(message)

    def _options_to_repeat(self) -> list[str]:
        """For a rerun command."""
        option = self.config.option
        if not self.comparing:
            return []
        limits = [
            f"{c.field}:{c.threshold}{'%' * isinstance(c, PercentageRegressionCheck)}"
            for c in option.benchmark_compare_fail or []
        ]
        return [
            *(["--benchmark-compare-fail", *limits] if limits else []),
            *[f"--benchmark-storage={option.benchmark_storage}"] * bool(self.run_id),
            f"--benchmark-compare={self.run_id}" if self.run_id else "--benchmark-compare",
            *[f"--baselines={option.baselines}"] * bool(option.baselines),
            *["--require=baseline"] * self.required,
        ]

    def _take_threshold(self) -> float | None:
        """Without an id, pytest-benchmark compares nothing from here on: it passes too much."""
        option = self.config.option
        limits = option.benchmark_compare_fail or []
        ours = [
            c for c in limits if isinstance(c, PercentageRegressionCheck) and c.field == "median"
        ]
        others = [limit for limit in limits if limit not in ours]
        if self.run_id:
            others += [OnlyForOtherTests(limit.field, limit.threshold) for limit in ours]
        elif others:
            raise pytest.UsageError(
                "baselines are compared by median: write --benchmark-compare-fail=median:10%"
            )
        option.benchmark_compare, option.benchmark_compare_fail = self.run_id or [], others or None
        return min((limit.threshold / 100 for limit in ours), default=None)

    def _from_baseline_file(self) -> Comparison:
        site = self.config.option.baselines
        if path := baselines.find(self.machine.model, site):
            shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
            entries = baselines.load(path).benchmarks
            return Comparison(entries, str(shown), self.required, self.threshold)
        folders = " or ".join(map(str, baselines.folders(site)))
        nowhere = f"there is no {self.destination.name} in {folders}; --save-baseline makes one"
        if self.required:
            raise pytest.UsageError(f"--require baseline: {nowhere}")
        return Comparison({}, nowhere, self.required, self.threshold)

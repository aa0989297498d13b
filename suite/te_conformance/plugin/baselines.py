"""Loads the baseline before anything is timed, and sums up and saves when the run ends."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import pytest
from pytest_benchmark.utils import PercentageRegressionCheck

from te_conformance.plugin.session import CONTEXT
from te_conformance.plugin.verdict import NOTES
from te_conformance.report import timings
from te_conformance.store import baselines, upgrades
from te_conformance.store.baselines import Entry
from te_conformance.store.files import BadFile
from te_conformance.store.timings import TimingResult
from te_conformance.timing.catalogue import CATALOGUE
from te_conformance.timing.verdict import changed_stack

BASELINES = pytest.StashKey["Baselines"]()


def pytest_configure(config: pytest.Config) -> None:
    if CONTEXT in config.stash:
        try:
            config.stash[BASELINES] = Baselines(config)
        except BadFile as error:
            raise pytest.UsageError(f"unusable baseline {error}") from error
        config.pluginmanager.register(config.stash[BASELINES])


class Baselines:
    def __init__(self, config: pytest.Config) -> None:
        option = config.option
        self.config, self.machine = config, config.stash[CONTEXT].machine
        self.required = "baseline" in option.require
        self.comparing = option.benchmark_compare is True or self.required
        self.saving = option.save_baseline or option.extend_baseline
        self.results: list[TimingResult] = []
        self.destination = baselines.folders(option.baselines)[0] / f"{self.machine.model}.json"
        self._refuse_traps()

        self.threshold = self._take_threshold() if self.comparing else None
        self.source = (
            baselines.find(self.machine.model, option.baselines) if self.comparing else None
        )
        self.entries: dict[str, Entry] = (
            baselines.load(self.source).benchmarks if self.source else {}
        )
        if self.required and not self.source:
            raise pytest.UsageError(f"--require baseline: {self._nowhere()}")
        if self.saving:
            self._check_destination()

    def predates(self, result: TimingResult) -> bool:
        """Whether the baseline is older than this workload, and so could not have timed it."""
        return upgrades.is_newer(result.key, result.entry.workload_version, self.entries)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.results:
            terminalreporter.section(f"timings on {self.machine.device}")
            for line in timings.table(self.results) + timings.findings(self.results):
                terminalreporter.line(line)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.config.option.collectonly:
            return
        notes, problems = self.config.stash[NOTES], []
        if self.comparing:
            gaps = self._gaps()
            notes += self._comparison() + self._upgraded() + gaps
            problems += ["--require baseline is not met"] * bool(gaps and self.required)
        elif self.results and not self.saving:
            notes.append("speed: measured, not judged (--benchmark-compare does that)")
        if self.saving:
            if refusal := self._save(session):
                problems.append(f"baseline not saved: {refusal}")
            else:
                notes.append(f"baseline: saved {len(self.results)} timings in {self.destination}")
        notes += problems
        if problems and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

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
            "--require baseline cannot be met by --benchmark-compare=ID": self.required
            and isinstance(run_id, str),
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

    def _take_threshold(self) -> float | None:
        """From here on pytest-benchmark compares nothing: it passes too much."""
        option = self.config.option
        checks = option.benchmark_compare_fail or []
        option.benchmark_compare, option.benchmark_compare_fail = [], None
        if not all(
            isinstance(c, PercentageRegressionCheck) and c.field == "median" for c in checks
        ):
            raise pytest.UsageError(
                "baselines are compared by median: write --benchmark-compare-fail=median:10%"
            )
        return min((check.threshold / 100 for check in checks), default=None)

    def _check_destination(self) -> None:
        if self.destination.exists():
            baselines.load(self.destination)
        folder = next(parent for parent in self.destination.parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise pytest.UsageError(
                f"cannot save a baseline: {folder} is not a writable folder; use --baselines=DIR"
            )

    def _nowhere(self) -> str:
        folders = " or ".join(map(str, baselines.folders(self.config.option.baselines)))
        return f"there is no {self.destination.name} in {folders}; --save-baseline makes one"

    def _comparison(self) -> list[str]:
        if not self.source or not self.results:
            return []
        counts = Counter(result.verdict for result in self.results)
        words = ", ".join(f"{n} {word}" for word, n in counts.items())
        causes = Counter(r.cause for r in self.results if r.verdict == "inconclusive")
        changed = {
            changed_stack(self.entries[result.key], result.entry)
            for result in self.results
            if result.key in self.entries
        }
        return [
            f"speed: {words}, against {_briefly(self.source)}",
            *(f"inconclusive ({n}): {cause}" for cause, n in causes.items()),
            *(f"changed since the baseline: {change}" for change in sorted(changed) if change),
        ]

    def _upgraded(self) -> list[str]:
        """Gaps that a newer release of the suite opened. They are not the user's doing."""
        newer = ", ".join(result.key for result in self.results if self.predates(result))
        retired = ", ".join(key for key, entry in self._gone() if upgrades.is_retired(key, entry))
        notices = {
            "newer than the baseline, so not judged (--save-baseline adds them)": newer,
            "retired since the baseline": retired,
        }
        return [f"notice: {what}: {keys}" for what, keys in notices.items() if keys]

    def _gone(self) -> list[tuple[str, Entry]]:
        existing = {str(entry.workload) for entry in CATALOGUE}
        return [
            (key, entry)
            for key, entry in self.entries.items()
            if key.partition("/")[0] in self.config.stash[CONTEXT].targets
            and key.partition("/")[2] not in existing
        ]

    def _gaps(self) -> list[str]:
        if not self.source:
            return [f"speed: no baseline, so nothing was judged: {self._nowhere()}"]
        vanished = [key for key, entry in self._gone() if not upgrades.is_retired(key, entry)]
        new = [r.key for r in self.results if r.verdict == "no baseline" and not self.predates(r)]
        judged = any(result.verdict in ("same", "faster", "slower") for result in self.results)
        return (
            [f"no baseline for: {', '.join(new)}"] * bool(new)
            + [f"vanished or renamed since the baseline: {', '.join(vanished)}"] * bool(vanished)
            + ["speed: nothing could be judged"] * (not judged)
        )

    def _save(self, session: pytest.Session) -> str | None:
        """Returns why it did not."""
        if not self.results:
            return "nothing was timed"
        if session.exitstatus != pytest.ExitCode.OK:
            return "the run did not pass"
        if disturbed := next((result for result in self.results if result.disturbance), None):
            return f"{disturbed.disturbance} during {disturbed.key}"
        note = {"note": self.config.option.baseline_note}
        entries = {result.key: result.entry.model_copy(update=note) for result in self.results}
        extend = self.config.option.extend_baseline
        try:
            self.destination.parent.mkdir(parents=True, exist_ok=True)
            baselines.save(self.destination, self.machine.device, entries, extend)
        except (BadFile, OSError) as error:
            return str(error)
        return None


def _briefly(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path

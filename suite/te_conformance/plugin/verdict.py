"""Ends every run by saying what was tested, on what, and what was not."""

import os
import shlex
from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import pytest

from te_conformance.machine.capabilities import WHY_NOT
from te_conformance.plugin.options import SUBJECTS
from te_conformance.plugin.selection import is_check, parameters
from te_conformance.plugin.session import BENCH
from te_conformance.targets.registry import why_unavailable

KINDS = [*SUBJECTS, "benchmark"]

NOTES = pytest.StashKey[list[str]]()
"""Lines that other parts of the plugin add to the verdict."""


def pytest_configure(config: pytest.Config) -> None:
    config.stash[NOTES] = []
    if BENCH in config.stash and not (config.option.collectonly or config.option.setuponly):
        config.pluginmanager.register(Verdict(config))


@dataclass(frozen=True)
class Outcome:
    target: str
    kind: str
    quantized: bool
    emulated: list[str]
    notes: list[str]
    result: str
    reason: str


class Verdict:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.bench = config, config.stash[BENCH]
        self.outcomes: dict[str, Outcome] = {}
        self.deselected = 0
        self.session: pytest.Session

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.session = session

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self.deselected += sum(map(is_check, items))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if is_check(item):
            markers = {marker.name for marker in item.iter_markers()}
            target = self.bench.targets[str(parameters(item)["target"])]
            # On the report, this also arrives from pytest-xdist's workers.
            report.check = {
                "target": target.name,
                "kind": next(kind for kind in KINDS if kind in markers),
                "quantized": "quantized" in markers,
                "emulated": sorted(markers & target.emulated),
                "notes": (getattr(item, "funcargs", None) or {}).get("notes", []),
            }
            if report.failed and hasattr(report.longrepr, "addsection"):
                report.longrepr.addsection("to rerun", self._rerun(item))
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "check") and (report.when == "call" or not report.passed):
            result, reason = str(report.outcome), ""
            if report.skipped and hasattr(report, "wasxfail"):
                result, reason = "xfailed", report.wasxfail
            elif isinstance(report.longrepr, tuple | list):
                reason = report.longrepr[2].removeprefix("Skipped: ")
            self.outcomes[report.nodeid] = Outcome(**report.check, result=result, reason=reason)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_worker = hasattr(self.config, "workerinput")
        if session.exitstatus == pytest.ExitCode.OK and not self._ran() and not is_worker:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # After every other summary.
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        yield
        passed = self.session.exitstatus == pytest.ExitCode.OK
        terminalreporter.section("verdict", green=passed, red=not passed)
        for line in [self._headline(), *self._tested(), *self._not_tested()]:
            terminalreporter.line(line)
        for line in self.config.stash[NOTES]:
            terminalreporter.line(line)

    def _ran(self) -> list[Outcome]:
        return [o for o in self.outcomes.values() if o.result in ("passed", "failed")]

    def _headline(self) -> str:
        words: dict[int, str] = {
            pytest.ExitCode.OK: "PASSED",
            pytest.ExitCode.TESTS_FAILED: "FAILED",
            pytest.ExitCode.NO_TESTS_COLLECTED: "NOTHING TESTED",
        }
        word = words.get(self.session.exitstatus, "INCOMPLETE")
        machine = self.bench.machine
        simulated = " with simulated TE" * machine.te.simulated
        return f"{word} on {machine.device}{simulated}, level {self.config.option.level}"

    def _tested(self) -> list[str]:
        lines = []
        for target in self.bench.targets:
            ran = [outcome for outcome in self._ran() if outcome.target == target]
            results, kinds = Counter(o.result for o in ran), Counter(o.kind for o in ran)
            by_kind = ", ".join(f"{kinds[kind]} {kind}" for kind in KINDS if kinds[kind])
            if ran:
                totals = f"{results['passed']} passed, {results['failed']} failed"
                lines.append(f"target {target}: {totals} ({by_kind})")
            if emulated := sorted({recipe for outcome in ran for recipe in outcome.emulated}):
                lines.append(f"  emulated, for lack of a kernel: {', '.join(emulated)}")
            lines += [f"  {note}" for outcome in ran for note in outcome.notes]
        wanted = self.bench.machine.torchao and not self.config.option.target
        if wanted and (why := why_unavailable("torchao", self.bench.machine)):
            lines.append(f"target torchao: not tested ({why})")
        return lines

    def _not_tested(self) -> list[str]:
        machine, ran = self.bench.machine, self._ran()
        on_te = [outcome for outcome in ran if outcome.target == "te"]
        if not on_te:
            te = f"not tested ({WHY_NOT['te'](machine) or 'none of its checks ran'})"
        elif machine.te.simulated:
            te = f"{machine.te.version} simulated (its Python ran on the CPU; its kernels did not)"
        else:
            in_fp8 = any(outcome.quantized for outcome in on_te)
            te = f"{machine.te.version} tested{'' if in_fp8 else ', but not in FP8'}"
        if machine.gpu and any(outcome.quantized for outcome in ran):
            cores = "tested"
        else:
            cores = f"not tested ({WHY_NOT['fp8'](machine) or 'no FP8 check ran'})"
        labels = {"skipped": "skipped", "xfailed": "known fault"}
        reasons = Counter(
            (o.result, o.reason) for o in self.outcomes.values() if o.result in labels
        )
        return [
            f"Transformer Engine: {te}",
            f"FP8 tensor cores: {cores}",
            *(f"{labels[result]} ({n}): {reason}" for (result, reason), n in reasons.items()),
            *([f"not selected: {self.deselected} checks"] if self.deselected else []),
        ]

    def _rerun(self, item: pytest.Item) -> str:
        option = self.config.option
        command = shlex.split(os.environ.get("TE_CONFORMANCE_COMMAND", "pytest"))
        command += ["-k", item.name, f"--level={option.level}", f"--seed={option.seed}"]
        if item.get_closest_marker("benchmark"):
            command += ["--benchmark-compare"]
        if "soak_seconds" in getattr(item, "fixturenames", ()):
            command += [f"--soak={option.soak:g}s"]
        return shlex.join(command + ["--cpu"] * option.cpu)

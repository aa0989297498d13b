"""Collects the checks' records, and decides the exit status and the verdict."""

from typing import Any

import pytest

from te_conformance.machine import requirements
from te_conformance.paths import RUN_INI
from te_conformance.plugin import known_issue_verdict, recordings
from te_conformance.plugin.baselines import BASELINES
from te_conformance.plugin.models import Coverage
from te_conformance.plugin.records import check_in
from te_conformance.plugin.selection import is_check
from te_conformance.plugin.session import CONTEXT, NOTES, PROBLEMS, runs_nothing
from te_conformance.report import ledger, verdict
from te_conformance.store.results import Check, Ending
from te_conformance.targets.registry import why_unavailable
from te_conformance.targets.te import surface

VERDICT = pytest.StashKey["Verdict"]()

_STATUS: dict[int, Any] = {
    pytest.ExitCode.OK: "passed",
    pytest.ExitCode.TESTS_FAILED: "failed",
    pytest.ExitCode.NO_TESTS_COLLECTED: "nothing tested",
}


def pytest_configure(config: pytest.Config) -> None:
    if CONTEXT in config.stash and not (runs_nothing(config) or hasattr(config, "workerinput")):
        config.stash[VERDICT] = Verdict(config)
        config.pluginmanager.register(config.stash[VERDICT])


class Verdict:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.context = config, config.stash[CONTEXT]
        self.checks: dict[str, Check] = {}
        self.shown: dict[str, list[str]] = {}
        """For each check, the requirements that it meets if it passes."""
        self.deselected = 0
        self.other_tests_ran = self.cut_short = False
        self.ending = Ending()

    @property
    def applies(self) -> bool:
        """False for a plain pytest run of other tests, which asked nothing of this suite."""
        option, baselines = self.config.option, self.config.stash[BASELINES]
        asked = [option.require, option.target, option.checks, option.report, option.model]
        asked += [option.record, option.replay]
        asked += [baselines.comparing, baselines.saving, self.config.inipath == RUN_INI]
        return any([*asked, self.checks, self.deselected]) or not self.other_tests_ran

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self.deselected += sum(map(is_check, items))

    def pytest_keyboard_interrupt(self) -> None:
        self.cut_short = True  # Also by pytest.exit(), which may ask for status 0.

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        check = check_in(report)
        if check is None:
            self.other_tests_ran |= report.when == "call"
        elif check.key not in self.checks or self.checks[check.key].outcome != "failed":
            self.checks[check.key], self.shown[check.key] = check, getattr(report, "shown", [])

    @pytest.hookimpl(trylast=True)  # After everything that may report a problem.
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.applies:
            self.conclude(session)

    def conclude(self, session: pytest.Session) -> None:
        option, machine = self.config.option, self.context.machine
        checks = list(self.checks.values())
        passed = [self.shown[check.key] for check in checks if check.outcome == "passed"]
        problems = requirements.unmet(option.target, option.require, passed)
        models = Coverage(self.config, checks)
        finished = session.exitstatus in _STATUS and not (self.cut_short or session.shouldfail)
        upgrade = recordings.conclude(self.config, checks, finished and not session.shouldstop)
        obstacles = models.obstacles()
        issues = known_issue_verdict.conclude(self.config, checks)
        obstacles += issues.problems
        problems += [*obstacles, *models.problems(), *upgrade.problems]
        problems += self.config.stash[PROBLEMS]
        if session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = self._exit_status(bool(problems))
        if obstacles and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        status = _STATUS.get(session.exitstatus, "incomplete")
        lines = [
            verdict.headline(status, machine, option.level),
            *[f"stopped: {session.shouldstop}"] * bool(session.shouldstop),
            *["no check was found: a check is a test that uses the `target` fixture"]
            * (self.other_tests_ran and not checks and not self.deselected),
            *problems,
            *verdict.by_target(checks, self.context.targets),
            *self._untested_torchao(),
            *verdict.te_and_tensor_cores(checks, machine),
            *models.lines(),
            *issues.lines,
            *upgrade.lines,
            *(unknown_parts_of_te() if "te" in self.context.targets else []),
            *[f"not selected: {self.deselected} checks"] * bool(self.deselected),
            *verdict.reasons([c for c in checks if not issues.has_counted(c)], checks),
            *self.config.stash[NOTES],
        ]
        self.ending = Ending(
            status=status, verdict=lines, layers=models.speeds(), known_issues=issues.present
        )

    def _exit_status(self, has_problems: bool) -> pytest.ExitCode:
        """For a run that pytest itself would pass."""
        outcomes = {check.outcome for check in self.checks.values()}
        if self.cut_short:
            return pytest.ExitCode.INTERRUPTED
        if not outcomes & {"passed", "failed"}:
            return pytest.ExitCode.NO_TESTS_COLLECTED
        failed = has_problems or "failed" in outcomes
        return pytest.ExitCode.TESTS_FAILED if failed else pytest.ExitCode.OK

    def _untested_torchao(self) -> list[str]:
        machine = self.context.machine
        wanted = machine.torchao and not self.config.option.target
        why = wanted and why_unavailable("torchao", machine)
        return [f"target torchao: not tested ({why})"] if why else []


def unknown_parts_of_te() -> list[str]:
    try:
        return ledger.verdict(ledger.draw_up(surface.version(), surface.entries()))
    except Exception as error:  # Whatever a new TE looks like, the run keeps its verdict.
        return [f"TE's new options could not be counted: {type(error).__name__}: {error}"]

"""Ends every run by saying what was tested, on what, and what was not."""

from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

from te_conformance.machine.capabilities import WHY_NOT
from te_conformance.plugin.records import KINDS, check_in
from te_conformance.plugin.selection import is_check
from te_conformance.plugin.session import CONTEXT
from te_conformance.report.causes import cause_of
from te_conformance.store.results import Check, Ending
from te_conformance.targets.registry import why_unavailable

NOTES = pytest.StashKey[list[str]]()
"""Lines that other parts of the plugin add to the verdict."""
VERDICT = pytest.StashKey["Verdict"]()

_STATUS: dict[int, Any] = {
    pytest.ExitCode.OK: "passed",
    pytest.ExitCode.TESTS_FAILED: "failed",
    pytest.ExitCode.NO_TESTS_COLLECTED: "nothing tested",
}


def pytest_configure(config: pytest.Config) -> None:
    config.stash[NOTES] = []
    is_worker = hasattr(config, "workerinput")
    if CONTEXT in config.stash and not (
        config.option.collectonly or config.option.setuponly or is_worker
    ):
        config.stash[VERDICT] = Verdict(config)
        config.pluginmanager.register(config.stash[VERDICT])


class Verdict:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.context = config, config.stash[CONTEXT]
        self.checks: dict[str, Check] = {}
        self.deselected = 0
        self.ending = Ending()

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self.deselected += sum(map(is_check, items))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if check := check_in(report):
            self.checks[check.key] = check

    @pytest.hookimpl(trylast=True)  # After everything that may change the exit status.
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.OK and not self._ran():
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
        status, machine = _STATUS.get(session.exitstatus, "incomplete"), self.context.machine
        simulated = " with simulated TE" * machine.te.simulated
        lines = [
            f"{status.upper()} on {machine.device}{simulated}, level {self.config.option.level}",
            *[f"stopped: {session.shouldstop}"] * bool(session.shouldstop),
            *self._tested(),
            *self._not_tested(),
            *self._reasons(),
            *self.config.stash[NOTES],
        ]
        self.ending = Ending(status=status, verdict=lines)

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # After every other summary.
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        yield
        passed = self.ending.status == "passed"
        terminalreporter.section("verdict", green=passed, red=not passed)
        for line in self.ending.verdict:
            terminalreporter.line(line)

    def _ran(self) -> list[Check]:
        return [check for check in self.checks.values() if check.outcome in ("passed", "failed")]

    def _tested(self) -> list[str]:
        lines = []
        for target in self.context.targets:
            ran = [check for check in self._ran() if check.target == target]
            outcomes, kinds = Counter(c.outcome for c in ran), Counter(c.kind for c in ran)
            by_kind = ", ".join(f"{kinds[kind]} {kind}" for kind in KINDS if kinds[kind])
            if ran:
                totals = f"{outcomes['passed']} passed, {outcomes['failed']} failed"
                lines.append(f"target {target}: {totals} ({by_kind})")
            if emulated := sorted({recipe for check in ran for recipe in check.emulated}):
                lines.append(f"  emulated, for lack of a kernel: {', '.join(emulated)}")
            lines += dict.fromkeys(f"  {note}" for check in ran for note in check.evidence.notes)
        wanted = self.context.machine.torchao and not self.config.option.target
        if wanted and (why := why_unavailable("torchao", self.context.machine)):
            lines.append(f"target torchao: not tested ({why})")
        return lines

    def _not_tested(self) -> list[str]:
        machine, ran = self.context.machine, self._ran()
        on_te = [check for check in ran if check.target == "te"]
        if not on_te:
            te = f"not tested ({WHY_NOT['te'](machine) or 'none of its checks ran'})"
        elif machine.te.simulated:
            te = f"{machine.te.version} simulated (its Python ran on the CPU; its kernels did not)"
        else:
            in_fp8 = any(check.quantized for check in on_te)
            te = f"{machine.te.version} tested{'' if in_fp8 else ', but not in FP8'}"
        real_gpu = not WHY_NOT["gpu"](machine)
        if real_gpu and any(check.quantized and not check.emulated for check in ran):
            cores = "tested"
        else:
            cores = f"not tested ({WHY_NOT['fp8'](machine) or 'no FP8 check ran'})"
        unselected = [f"not selected: {self.deselected} checks"] * bool(self.deselected)
        return [f"Transformer Engine: {te}", f"FP8 tensor cores: {cores}", *unselected]

    def _reasons(self) -> list[str]:
        checks = list(self.checks.values())
        labels = {"skipped": "skipped", "xfailed": "known fault", "failed": "likely cause"}
        labels["passed"] = "notice"
        reasons = Counter(
            (labels[c.outcome], cause_of(c, checks).likely if c.outcome == "failed" else c.message)
            for c in checks
            if c.outcome != "passed" or c.message
        )
        return [f"{label} ({count}): {reason}" for (label, reason), count in reasons.items()]

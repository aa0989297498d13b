"""Shows known faults as expected failures, so that they are neither red nor hidden."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from te_conformance.machine.capabilities import dotted, te_is_newer_than_known
from te_conformance.machine.description import Machine
from te_conformance.paths import CHECKS, PACKAGE
from te_conformance.plugin.selection import DEFINED, is_check, target_of
from te_conformance.plugin.session import CONTEXT, NOTES
from te_conformance.store import known_issues
from te_conformance.store.files import BadFile
from te_conformance.store.known_issues import Issue

SHIPPED = PACKAGE / "known_issues.toml"


def pytest_configure(config: pytest.Config) -> None:
    if CONTEXT not in config.stash:
        return
    context = config.stash[CONTEXT]
    te = context.machine.te.version if "te" in context.targets else None
    gpu = context.machine.gpu
    versions = {
        "te": te,
        "torch": context.machine.torch,
        "capability": dotted(gpu.capability) if gpu else None,
    }
    try:
        issues = {
            issue: path
            for path in (*config.option.known_issues, SHIPPED)
            for issue in known_issues.load(path)
            if issue.applies(versions) and not (issue.in_kernels and context.machine.te.simulated)
        }
    except BadFile as error:
        raise pytest.UsageError(f"unusable known-issues file {error}") from error
    config.pluginmanager.register(KnownIssues(issues, context.machine))


class KnownIssues:
    def __init__(self, issues: dict[Issue, Path], machine: Machine) -> None:
        self.issues, self.machine = issues, machine
        self.expected: dict[str, list[Issue]] = {}

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if is_check(item) and (found := [i for i in self.issues if _covers(i, item)]):
            self.expected[item.nodeid] = found
            fatal = [issue for issue in found if issue.fatal]
            reason, strict = _reason((fatal or found)[0]), any(map(self._must_fail, found))
            item.add_marker(pytest.mark.xfail(reason=reason, strict=strict, run=not fatal))

    def _must_fail(self, issue: Issue) -> bool:
        """A shipped entry is strict only on kernels and releases on which it was reproduced."""
        if self.issues[issue] != SHIPPED:
            return True
        reproduced = issue.seen_on_gpu or self.machine.te.simulated
        return reproduced and not te_is_newer_than_known(self.machine)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        config = session.config
        if any(CHECKS.is_relative_to(Path(arg).resolve()) for arg in config.args):
            config.stash[NOTES] += [
                f"known issue matches no check: {issue.check} (in {path})"
                for issue, path in self.issues.items()
                if not any(_covers(issue, item) for item in config.stash.get(DEFINED, []))
            ]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        if call.excinfo and hasattr(report, "wasxfail") and item.nodeid in self.expected:
            failure = call.excinfo.exconly()
            if call.excinfo.errisinstance(pytest.xfail.Exception):
                report.wasxfail = report.wasxfail.replace("[NOTRUN]", "not run, as it is fatal:")
                return report
            issue = next((i for i in self.expected[item.nodeid] if i.symptom in failure), None)
            if issue:
                report.wasxfail = _reason(issue)
            else:
                del report.wasxfail
                report.outcome = "failed"
        return report


def _covers(issue: Issue, item: pytest.Item) -> bool:
    return issue.matches(item.name) and (not issue.te or target_of(item).name == "te")


def _reason(issue: Issue) -> str:
    ranges = {"TE": issue.te, "torch": issue.torch, "compute capability": issue.capability}
    versions = [f"{name} {wanted}" for name, wanted in ranges.items() if wanted]
    details = ", ".join([*versions, *filter(None, [issue.link])])
    return f"{issue.reason} ({details})" if details else issue.reason

"""Shows known faults as strict expected failures, so that they are neither red nor hidden."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from te_conformance.paths import CHECKS, PACKAGE
from te_conformance.plugin.selection import DEFINED, is_check, parameters
from te_conformance.plugin.session import BENCH
from te_conformance.plugin.verdict import NOTES
from te_conformance.store import known_issues
from te_conformance.store.files import BadFile
from te_conformance.store.known_issues import Issue

SHIPPED = PACKAGE / "known_issues.toml"


def pytest_configure(config: pytest.Config) -> None:
    if BENCH not in config.stash:
        return
    bench = config.stash[BENCH]
    te = bench.machine.te.version if "te" in bench.targets else None
    versions = {"te": te, "torch": bench.machine.torch}
    try:
        issues = {
            issue: path
            for path in (*config.option.known_issues, SHIPPED)
            for issue in known_issues.load(path)
            if issue.applies(versions) and not (issue.in_kernels and bench.machine.te.simulated)
        }
    except BadFile as error:
        raise pytest.UsageError(f"unusable known-issues file {error}") from error
    config.pluginmanager.register(KnownIssues(issues))


class KnownIssues:
    def __init__(self, issues: dict[Issue, Path]) -> None:
        self.issues = issues
        self.expected: dict[str, list[Issue]] = {}

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if is_check(item) and (found := [i for i in self.issues if _covers(i, item)]):
            self.expected[item.nodeid] = found
            item.add_marker(pytest.mark.xfail(reason=_reason(found[0]), strict=True))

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
        if item.nodeid in self.expected and call.excinfo and hasattr(report, "wasxfail"):
            failure = call.excinfo.exconly()
            issue = next((i for i in self.expected[item.nodeid] if i.symptom in failure), None)
            if issue:
                report.wasxfail = _reason(issue)
            else:
                del report.wasxfail
                report.outcome = "failed"
        return report


def _covers(issue: Issue, item: pytest.Item) -> bool:
    return issue.matches(item.name) and (not issue.te or parameters(item)["target"] == "te")


def _reason(issue: Issue) -> str:
    versions = [f"{name} {r}" for name, r in (("TE", issue.te), ("torch", issue.torch)) if r]
    details = ", ".join([*versions, *filter(None, [issue.link])])
    return f"{issue.reason} ({details})" if details else issue.reason

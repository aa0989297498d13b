"""Shows known issues as expected failures, so that they are neither red nor hidden.

An issue with a script excuses single measures or an exception, and only while the script shows the
bug. One without goes by its range, excuses the failure as a whole, and must show.
"""

from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from te_conformance.judge.measure import Expectations
from te_conformance.known_issues.excuses import Excuses
from te_conformance.known_issues.running import Scripts
from te_conformance.known_issues.stacks import Stack
from te_conformance.machine.capabilities import dotted
from te_conformance.paths import CHECKS
from te_conformance.plugin.selection import DEFINED, is_check, parameters, target_of
from te_conformance.plugin.session import CONTEXT, NOTES, plugins_of
from te_conformance.spec.grid import Row
from te_conformance.store.files import BadFile
from te_conformance.store.known_issues import Issue, Match, load, shipped
from te_conformance.store.results import Evidence


class Pattern(NamedTuple):
    """A match by a check's name, or by the row of the grid that a check takes as its `layer`."""

    issue: Issue
    match: Match

    def covers(self, item: pytest.Item) -> bool:
        only_te = self.issue.te or self.match.te
        covers = self.match.covers(item.name)
        if self.issue.script and isinstance(row := parameters(item).get("layer"), Row):
            covers |= self.match.culprits(row.module, row.recipe, row.names) is not None
        return covers and (not only_te or target_of(item).name == "te")


EXCUSES = pytest.StashKey[Excuses]()
LISTED = pytest.StashKey[list[Issue]]()
"""Whether they apply or not. A site's come first."""
_PATTERNS = pytest.StashKey[list[Pattern]]()
_MET, _RESEMBLED = pytest.StashKey[list[Issue]](), pytest.StashKey[list[Issue]]()
_EVIDENCE = pytest.StashKey[Evidence]()
# A second process on the GPU would disturb these.
_NEED_THE_GPU_ALONE = ("benchmark", "hardware", "distributed")


def pytest_configure(config: pytest.Config) -> None:
    if CONTEXT not in config.stash:
        return
    context = config.stash[CONTEXT]
    machine, capability = context.machine, context.machine.te_capability
    te = machine.te.version if "te" in context.targets else None
    stack = Stack(te, machine.torch, capability and dotted(capability), machine.te.simulated)
    scripts = Scripts("cuda" if machine.gpu else "cpu", plugins_of(config))
    if machine.gpu and machine.gpu.exclusive:
        scripts.obstacle = "in exclusive-process mode, no second process can open the GPU"
    config.add_cleanup(scripts.close)
    try:
        of_sites = {path: load(path) for path in config.option.known_issues}
    except BadFile as error:
        raise pytest.UsageError(f"unusable known-issues file {error}") from error
    config.stash[LISTED] = [*(issue for own in of_sites.values() for issue in own), *shipped()]
    config.stash[EXCUSES] = Excuses(config.stash[LISTED], stack, scripts)
    config.pluginmanager.register(KnownIssues(config.stash[EXCUSES], of_sites))


@pytest.fixture(scope="session")
def excuses(pytestconfig: pytest.Config) -> Excuses:
    return pytestconfig.stash[EXCUSES]


def evidence_of(item: pytest.Item) -> Evidence:
    own = (getattr(item, "funcargs", None) or {}).get("evidence")
    return own if isinstance(own, Evidence) else item.stash.setdefault(_EVIDENCE, Evidence())


def add_remarks(report: Any, title: str, remarks: list[str]) -> None:
    """Adds them to the failure's traceback, and to the message that is recorded."""
    report.remarks = [*getattr(report, "remarks", []), *remarks]
    if hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection(title, "\n".join(remarks))


def is_explained(item: pytest.Item, failure: str) -> bool:
    """Whether a known issue explains `failure`, which is one missed limit or an exception."""
    patterns = [] if item.config.option.runxfail else item.stash.get(_PATTERNS, [])
    resembled = [p.issue for p in patterns if p.issue.script and p.match.shows_in(failure)]
    if not resembled:
        return False
    present = item.config.stash[EXCUSES].present_among(resembled)
    item.stash.setdefault(_MET if present else _RESEMBLED, []).extend(present or resembled)
    return bool(present)


def judge_error(item: pytest.Item, error: Exception) -> None:
    """Ends the check as an expected failure, if an issue explains its exception."""
    expect = getattr(item, "funcargs", {}).get("expect")
    missed_a_limit = isinstance(expect, Expectations) and expect.has_raised
    if not missed_a_limit and is_explained(item, f"{type(error).__name__}: {error}"):
        judge_pass(item)


def judge_pass(item: pytest.Item) -> None:
    """Ends the check as an expected failure, if it passed only because misses were excused."""
    if met := item.stash.get(_MET, []):
        pytest.xfail(item.config.stash[EXCUSES].recorded(met, evidence_of(item)))


class KnownIssues:
    def __init__(self, excuses: Excuses, of_sites: dict[Path, list[Issue]]) -> None:
        self.excuses, self.of_sites = excuses, of_sites
        self.patterns = _patterns(excuses.issues)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if not is_check(item):
            return
        found = item.stash[_PATTERNS] = [p for p in self.patterns if p.covers(item)]
        fatal = [pattern.issue for pattern in found if pattern.issue.fatal]
        if marked := fatal or [pattern.issue for pattern in found if not pattern.issue.script]:
            item.add_marker(pytest.mark.xfail(reason=marked[0].summary, strict=True, run=not fatal))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        config = session.config
        if any(CHECKS.is_relative_to(Path(arg).resolve()) for arg in config.args):
            config.stash[NOTES] += [
                f"known issue matches no check: {pattern.match.check} (in {path})"
                for path, issues in self.of_sites.items()
                for pattern in _patterns(self.excuses.stack.listed(issues))
                if pattern.match.check
                and not any(map(pattern.covers, config.stash.get(DEFINED, [])))
            ]

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if any(map(item.get_closest_marker, _NEED_THE_GPU_ALONE)):
            self.excuses.scripts.close()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        if call.excinfo and hasattr(report, "wasxfail"):
            self._judge_by_range(item, call.excinfo, report)
        if report.failed and (remarks := self.excuses.remarks(item.stash.get(_RESEMBLED, []))):
            add_remarks(report, "known issues", remarks)
        return report

    def _judge_by_range(
        self, item: pytest.Item, raised: pytest.ExceptionInfo[BaseException], report: Any
    ) -> None:
        patterns = item.stash.get(_PATTERNS, [])
        if raised.errisinstance(pytest.xfail.Exception):  # Not run, or the check said so.
            reason = report.wasxfail.removeprefix("reason: ")  # Older pytest adds this.
            report.wasxfail = reason.replace("[NOTRUN]", "not run, as it is fatal:")
            if fatal := [pattern.issue for pattern in patterns if pattern.issue.fatal]:
                self.excuses.recorded(fatal, evidence_of(item))
        elif whole := [pattern for pattern in patterns if not pattern.issue.script]:
            if met := [p.issue for p in whole if p.match.shows_in(raised.exconly())]:
                report.wasxfail = self.excuses.recorded(met[:1], evidence_of(item))
            else:
                del report.wasxfail
                report.outcome = "failed"


def _patterns(issues: list[Issue]) -> list[Pattern]:
    return [Pattern(issue, match) for issue in issues for match in issue.match]

"""Shows known faults as expected failures, so that they are neither red nor hidden."""

from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from te_conformance.machine.capabilities import dotted, te_is_newer_than_known
from te_conformance.machine.description import Machine
from te_conformance.paths import CHECKS
from te_conformance.plugin.selection import DEFINED, is_check, target_of
from te_conformance.plugin.session import CONTEXT, NOTES
from te_conformance.store.files import BadFile
from te_conformance.store.known_issues import SHIPPED, Issue, Match, load

ISSUES = pytest.StashKey[list[Issue]]()


class Pattern(NamedTuple):
    """A match by a check's name."""

    path: Path
    issue: Issue
    match: Match

    def covers(self, item: pytest.Item) -> bool:
        only_te = self.issue.te or self.match.te
        return self.match.covers(item.name) and (not only_te or target_of(item).name == "te")


def pytest_configure(config: pytest.Config) -> None:
    if CONTEXT not in config.stash:
        return
    context = config.stash[CONTEXT]
    te = context.machine.te.version if "te" in context.targets else None
    gpu = context.machine.gpu
    imitated = "9.0" if context.machine.te.simulated else None  # The stand-in's, without a card.
    versions = {
        "te": te,
        "torch": context.machine.torch,
        "capability": dotted(gpu.capability) if gpu else imitated,
    }
    try:
        found = [
            (path, issue)
            for path in dict.fromkeys([*config.option.known_issues, SHIPPED])
            for listed in load(path)
            if (issue := listed.narrowed_to(versions))
            and not (issue.in_kernels and context.machine.te.simulated)
        ]
    except BadFile as error:
        raise pytest.UsageError(f"unusable known-issues file {error}") from error
    config.stash[ISSUES] = [issue for _, issue in found]
    patterns = [Pattern(path, i, match) for path, i in found for match in i.match if match.check]
    config.pluginmanager.register(KnownIssues(patterns, context.machine))


@pytest.fixture(scope="session")
def known_issues(pytestconfig: pytest.Config) -> list[Issue]:
    """Those that apply to this run, each with only the matches that do. A site's come first."""
    return pytestconfig.stash[ISSUES]


class KnownIssues:
    def __init__(self, patterns: list[Pattern], machine: Machine) -> None:
        self.patterns, self.machine = patterns, machine
        self.expected: dict[str, list[Pattern]] = {}

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if is_check(item) and (found := [p for p in self.patterns if p.covers(item)]):
            self.expected[item.nodeid] = found
            fatal = [pattern for pattern in found if pattern.issue.fatal]
            reason, strict = (fatal or found)[0].issue.summary, any(map(self._must_fail, found))
            item.add_marker(pytest.mark.xfail(reason=reason, strict=strict, run=not fatal))

    def _must_fail(self, pattern: Pattern) -> bool:
        """A shipped entry is strict only on kernels and releases on which it was reproduced."""
        if pattern.path != SHIPPED:
            return True
        reproduced = pattern.issue.seen_on_gpu or self.machine.te.simulated
        return reproduced and not te_is_newer_than_known(self.machine)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        config = session.config
        if any(CHECKS.is_relative_to(Path(arg).resolve()) for arg in config.args):
            config.stash[NOTES] += [
                f"known issue matches no check: {pattern.match.check} (in {pattern.path})"
                for pattern in self.patterns
                if not any(map(pattern.covers, config.stash.get(DEFINED, [])))
            ]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        if not (call.excinfo and hasattr(report, "wasxfail")):
            return report
        if call.excinfo.errisinstance(pytest.xfail.Exception):  # Not run, or the check said so.
            reason = report.wasxfail.removeprefix("reason: ")  # Older pytest adds this.
            report.wasxfail = reason.replace("[NOTRUN]", "not run, as it is fatal:")
        elif patterns := self.expected.get(item.nodeid):
            failure = call.excinfo.exconly()
            if issue := next((p.issue for p in patterns if p.match.shows_in(failure)), None):
                report.wasxfail = issue.summary
            else:
                del report.wasxfail
                report.outcome = "failed"
        return report

"""The terminal summary: one failure per likely cause, one table of timings, then the verdict."""

import copy
from collections.abc import Generator
from typing import Any

import pytest

from te_conformance.plugin.records import check_in
from te_conformance.plugin.verdict import VERDICT, Verdict
from te_conformance.report import models, terminal, timings
from te_conformance.store.results import Check
from te_conformance.timing.saved_runs import is_ours

HEIGHT = 40
# The last line of dots, two section titles and pytest's closing line.
OTHER_LINES = 4
# pytest-benchmark's options that ask for its own tables, with their defaults.
TABLE_OPTIONS = {"sort": "min", "group_by": "group", "name": "normal"} | dict.fromkeys(
    ["columns", "time_unit", "histogram", "cprofile", "verbose"]
)


@pytest.hookimpl(tryfirst=True)  # Before the header is printed.
def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if VERDICT in config.stash:
        config.pluginmanager.register(Terminal(config, config.stash[VERDICT]))


class Terminal:
    def __init__(self, config: pytest.Config, verdict: Verdict) -> None:
        self.config, self.verdict, option = config, verdict, config.option
        self.verbose = getattr(option, "verbose", 0) > 0
        self.tracebacks = getattr(option, "tbstyle", None) != "auto" or option.fulltrace
        if not self.tracebacks:
            option.tbstyle = "short"

    @pytest.hookimpl(wrapper=True)
    def pytest_report_header(self) -> Generator[None, Any, Any]:
        """These plugins' defaults say nothing of how the checks use them."""
        unused = () if self.verbose else ("benchmark: ", "hypothesis profile")
        return [part for part in (yield) if not (isinstance(part, str) and part.startswith(unused))]

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # Around every other summary.
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        if not self.verdict.applies:
            return (yield)
        checks, stats = list(self.verdict.checks.values()), dict(terminalreporter.stats)
        self._hide_benchmark_tables()
        if not self.tracebacks:
            self._group_failures(terminalreporter.stats, checks)
        if not (self.verbose or self.tracebacks) and self.config.option.reportchars == "fE":
            terminalreporter.reportchars = ""  # No list of failures or warnings; -r asks for them.
        yield
        terminalreporter.stats.update(stats)  # The closing line counts them all.

        table = self._timings(checks)
        if table:
            terminalreporter.section("timings")
            terminalreporter.line("\n".join(table))
        ending = self.verdict.ending
        passed, height = ending.status == "passed", HEIGHT - OTHER_LINES - len(table)
        terminalreporter.section("verdict", green=passed, red=not passed)
        lines = ending.verdict if self.verbose else terminal.fitted(ending.verdict, height)
        terminalreporter.line("\n".join(lines))

    def _timings(self, checks: list[Check]) -> list[str]:
        results = [result for check in checks for result in check.evidence.timings]
        layers = timings.aligned(models.speed_rows(self.verdict.ending.layers))
        if self.verbose:
            return timings.table(results) + timings.findings(results) + layers
        return layers or terminal.wrapped(timings.summary(results))

    def _hide_benchmark_tables(self) -> None:
        """Only our rows: other tests may use pytest-benchmark too."""
        session = self.config._benchmarksession  # type: ignore[attr-defined]
        chosen = {name: self.config.getoption(f"benchmark_{name}") for name in TABLE_OPTIONS}
        if not self.verbose and all((chosen[n] or None) == TABLE_OPTIONS[n] for n in chosen):
            session.groups = [
                (name, rows)
                for name, rows in session.groups or []
                if not any(is_ours(row["extra_info"]) for row in rows)
            ]

    def _group_failures(self, stats: dict[str, list[Any]], checks: list[Check]) -> None:
        groups = {group[0].key: group for group in terminal.failure_groups(checks)}

        def shown(report: Any) -> Any:
            check = check_in(report) if hasattr(report, "check") else None
            if check is None:
                return report
            if check.key not in groups and not self.verbose:
                return None
            report, notes = copy.copy(report), [f"Rerun: {check.rerun}"]
            if check.key in groups and not self.verbose:
                notes += terminal.describe_group(groups[check.key], checks)
            missed_a_limit = any(not measure.passed for measure in check.measures)
            text = terminal.wrapped([check.message]) if missed_a_limit else [report.traceback]
            report.longrepr = "\n".join([*text, *notes])
            return report

        for category in {"failed", "error"} & stats.keys():
            stats[category] = [report for report in map(shown, stats[category]) if report]

"""`--report=DIR`: results reach the disk as they come."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from te_conformance.plugin.records import check_in
from te_conformance.plugin.session import NOTES, setting_of
from te_conformance.plugin.verdict import VERDICT
from te_conformance.report import pages, reproducers
from te_conformance.store import report_folder, results
from te_conformance.store.results import Ending


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if config.option.report and VERDICT in config.stash:
        try:
            config.pluginmanager.register(Report(session, config.option.report))
        except OSError as error:
            raise pytest.UsageError(f"cannot write the report: {error}") from error


class Report:
    def __init__(self, session: pytest.Session, folder: Path) -> None:
        self.session, config = session, session.config
        self.folder, self.setting = folder.resolve(), setting_of(config)
        self.running: list[str] = []
        self.failed: set[str] = set()
        self.scripts: dict[str, list[str]] = {}
        config.add_cleanup(report_folder.claim(self.folder).release)
        self.writer = results.Writer(self.folder, self.setting)
        pages.write_unfinished(self.setting, [], self.folder)
        self.note = f"report: {folder / 'report.html'}"
        config.stash[NOTES].append(self.note)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.running.append(nodeid.rpartition("::")[2])
        with self._stopping_on_error():
            self.writer.update(Ending(running=self.running))
            pages.write_unfinished(self.setting, self.running, self.folder)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        check = check_in(report)
        name = report.nodeid.rpartition("::")[2]
        if check or report.when == "teardown":
            self.running = [other for other in self.running if other != name]
        if check and check.key not in self.failed:  # A retry does not replace a failure.
            if check.outcome == "failed":
                self.failed.add(check.key)
            if script := getattr(report, "reproducer", None):
                self.scripts[check.key] = script
            with self._stopping_on_error():
                self.writer.add(check, Ending(running=self.running))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        yield
        verdict = session.config.stash[VERDICT]
        running = self.running if verdict.ending.status == "incomplete" else []
        with self._stopping_on_error():
            self.writer.update(verdict.ending.model_copy(update={"running": running}))
            recorded = results.load(self.folder)
            reproducers.write(self.scripts, recorded.checks, self.folder)
            pages.write(recorded, self.folder)
            self.writer.close()
            return
        session.exitstatus = pytest.ExitCode.INTERRUPTED
        session.config.stash[NOTES].remove(self.note)
        verdict.conclude(session)
        with suppress(OSError):  # Keeps the checks, but nothing that says PASSED.
            for page in ("summary.md", "report.html"):
                (self.folder / page).unlink(missing_ok=True)
            self.writer.update(Ending())

    @contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.session.shouldstop = f"cannot write the report in {self.folder}: {error.strerror}"

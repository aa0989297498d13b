"""`--report=DIR`: results reach the disk as they come."""

import socket
from collections.abc import Generator
from pathlib import Path

import pytest

from te_conformance import __version__
from te_conformance.plugin.records import check_in
from te_conformance.plugin.session import CONTEXT
from te_conformance.plugin.verdict import NOTES, VERDICT
from te_conformance.report import pages
from te_conformance.store import results
from te_conformance.store.results import Ending, Setting


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if config.option.report and VERDICT in config.stash:
        try:
            config.pluginmanager.register(Report(config, config.option.report))
        except OSError as error:
            raise pytest.UsageError(f"cannot write the report: {error}") from error


class Report:
    def __init__(self, config: pytest.Config, folder: Path) -> None:
        machine, self.folder = config.stash[CONTEXT].machine, folder.resolve()
        self.setting = Setting(
            started=results.now(),
            suite=__version__,
            host=config.option.node_name or socket.gethostname(),
            device=machine.device,
            model=machine.model,
            uuid=machine.gpu.uuid if machine.gpu else None,
            simulated=machine.simulated,
            stack=machine.stack,
            flags=machine.flags,
            seed=config.option.seed,
            level=config.option.level,
        )
        self.running: list[str] = []
        self.folder.mkdir(parents=True, exist_ok=True)
        self.writer = results.Writer(self.folder, self.setting)
        pages.write_unfinished(self.setting, [], self.folder)
        config.stash[NOTES].append(f"report: {folder / 'report.html'}")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.running.append(nodeid.rpartition("::")[2])
        self.writer.update(Ending(running=self.running))
        pages.write_unfinished(self.setting, self.running, self.folder)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if check := check_in(report):
            self.running = [name for name in self.running if name != check.key]
            self.writer.add(check, Ending(running=self.running))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        yield
        ending = session.config.stash[VERDICT].ending
        running = self.running if ending.status == "incomplete" else []
        self.writer.update(ending.model_copy(update={"running": running}))
        self.writer.close()
        pages.write(results.load(self.folder), self.folder)

"""Keeps what the spy saw in checks that passed, and updates or verifies the ledger's record."""

import os
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

from te_conformance.machine.capabilities import dotted, release
from te_conformance.store import ledger
from te_conformance.targets.te import surface
from te_spy import watching

if watching.LOG in os.environ:  # A rank, which imports the run's plugins.
    watching.install()


def pytest_addoption(parser):
    parser.addoption(
        "--ledger",
        choices=["write", "add", "verify"],
        help="replace this release's record, add to it, or fail if it claims more than was seen",
    )


def pytest_configure(config):
    if not config.option.ledger:  # As in the command that reruns a failed check.
        return
    folder = tempfile.TemporaryDirectory(prefix="te-spy-")
    config.add_cleanup(folder.cleanup)
    os.environ[watching.LOG] = f"{folder.name}/log"
    watching.install()
    config.pluginmanager.register(Recorder(Path(os.environ[watching.LOG])))


class Recorder:
    def __init__(self, log):
        self.log, self.seen, self.outcome = log, set(), ""
        # The stand-in sets some switches for the whole run. That is not a check's doing.
        self.ambient = {f"{name}={value}" for name, value in os.environ.items()}

    def pytest_runtest_logstart(self):
        self.log.write_text("")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self):
        report = yield
        lines = set(self.log.read_text().splitlines()) - self.ambient
        report.given_to_te = [line.partition("=")[0] for line in lines]  # Crosses from xdist.
        return report

    def pytest_runtest_logreport(self, report):
        passed = report.when == "call" and report.passed and not hasattr(report, "wasxfail")
        if passed and hasattr(report, "check"):
            self.seen.update(report.given_to_te)

    def pytest_sessionfinish(self, session):
        if hasattr(session.config, "workerinput"):
            return
        mode, te = session.config.option.ledger, release(surface.version())
        seen = self.seen & set(surface.entries())
        if not seen or session.exitstatus == pytest.ExitCode.INTERRUPTED:
            problem = "no check on TE passed, or the run was cut short"
        elif mode == "verify":
            problem = _unfounded(te, seen)
        else:
            problem = None
            _update(te, seen, keep=mode == "add")
        self.outcome = f"ledger, {mode}: {problem or f'{len(seen)} seen on TE {dotted(te)}'}"
        if problem:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.write_line(self.outcome)


def _unfounded(te, seen):
    claimed = ledger.load_checked().get(te)
    if not claimed:
        return f"there is no record of TE {dotted(te)}"
    unseen = ", ".join(sorted(claimed - seen))
    return unseen and f"the record claims what this run did not show: {unseen}"


def _update(te, seen, keep):
    with FileLock(Path(tempfile.gettempdir(), f"te-spy-{os.getuid()}.lock")):
        checked = ledger.load_checked()
        ledger.save_checked(checked | {te: seen | checked.get(te, set()) if keep else seen})

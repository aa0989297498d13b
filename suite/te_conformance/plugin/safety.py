"""Deadlines, second attempts, and stopping after a fatal CUDA error."""

import faulthandler
import os
import sys
from collections.abc import Generator
from typing import Any

import pytest
import torch

from te_conformance.judge.measure import Expectations
from te_conformance.machine import detection
from te_conformance.plugin import known_issues
from te_conformance.plugin.fixtures import soak_share
from te_conformance.plugin.selection import is_check, target_of
from te_conformance.plugin.session import CONTEXT
from te_conformance.plugin.unsupported import reason_to_skip

REPEATED = pytest.StashKey[bool]()
"""Whether a failed check failed again."""
FIRST_FAILURE = pytest.StashKey[str]()

MOST_REPEATS = 5
# A second attempt would take too long, or would only read the first one's result.
NOT_REPEATED = {"timed", "soak_seconds", "trained", "ranks"}


def pytest_configure(config: pytest.Config) -> None:
    if CONTEXT in config.stash:
        config.pluginmanager.register(Safety(config))


class Safety:
    def __init__(self, config: pytest.Config) -> None:
        assert sys.__stderr__
        self.stderr = os.dup(sys.__stderr__.fileno())  # pytest will capture the original.
        self.option, self.on_gpu = config.option, config.stash[CONTEXT].machine.gpu is not None
        self.repeats = 0
        self.first: pytest.Item | None = None

    def pytest_unconfigure(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        os.close(self.stderr)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._start_deadline(item)
        try:
            return (yield)
        finally:
            faulthandler.cancel_dump_traceback_later()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        self._start_deadline(item)  # pytest cancels it when a test fails.

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        try:
            yield
        except Exception as error:
            if self.on_gpu and (fatal := detection.cuda_error()):
                item.session.shouldstop = f"CUDA is unusable after {item.name}: {fatal}"
            elif is_check(item):
                if reason := reason_to_skip(item, error):
                    pytest.skip(reason)
                if FIRST_FAILURE not in item.stash:  # A retry cannot excuse the first failure.
                    known_issues.judge_error(item, error)
                self._repeat(item)
            raise
        expect = getattr(item, "funcargs", {}).get("expect")
        if is_check(item) and isinstance(expect, Expectations) and not expect.closest:
            pytest.fail("nothing was measured: the check never called `expect`", pytrace=False)
        if FIRST_FAILURE in item.stash:
            item.stash[REPEATED] = False
            pytest.fail(f"it passed on a retry, after: {item.stash[FIRST_FAILURE]}", pytrace=False)
        known_issues.judge_pass(item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # After xfail markers have had their say.
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        """A result that is wrong only sometimes is the sign of a bad card, so no retry hides it."""
        report = yield
        if report.failed and call.excinfo and is_check(item):
            item.stash.setdefault(FIRST_FAILURE, call.excinfo.exconly())
        return report

    def _start_deadline(self, item: pytest.Item) -> None:
        """A C thread prints each traceback and ends the process. It needs no signal and no GIL."""
        if is_check(item) and not self.option.usepdb:
            self.first = self.first or item  # It also loads cuBLASLt, perhaps over a network.
            seconds = self.option.deadline * (1 + (item is self.first)) + soak_share(item)
            faulthandler.dump_traceback_later(seconds, file=self.stderr, exit=True)

    def _repeat(self, item: pytest.Item) -> None:
        """Runs a failed check again, to see whether it is intermittent. It stays failed."""
        fixtures = getattr(item, "funcargs", {})
        known = item.get_closest_marker("xfail")
        if known or self.repeats >= MOST_REPEATS or NOT_REPEATED & fixtures.keys():
            return
        self.repeats += 1
        target_of(item).reset()
        torch.manual_seed(self.option.seed)
        try:
            item.runtest()
        except (Exception, pytest.skip.Exception, pytest.fail.Exception):
            item.stash[REPEATED] = True
        else:
            item.stash[REPEATED] = False

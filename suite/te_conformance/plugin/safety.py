"""Deadlines, second attempts, and stopping once CUDA is beyond use."""

import faulthandler
import os
import sys
from collections.abc import Generator

import pytest
import torch

from te_conformance.machine import detection
from te_conformance.plugin.selection import is_check
from te_conformance.plugin.session import CONTEXT

REPEATED = pytest.StashKey[bool]()
"""Whether a failed check failed again."""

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
            return (yield)
        except Exception:
            if self.on_gpu and (error := detection.cuda_error()):
                item.session.shouldstop = f"CUDA is unusable after {item.name}: {error}"
            elif is_check(item):
                self._repeat(item)
            raise

    def _start_deadline(self, item: pytest.Item) -> None:
        """A C thread prints each stack and ends the process. It needs no signal and no GIL."""
        if is_check(item) and not self.option.usepdb:
            soak = self.option.soak * ("soak_seconds" in getattr(item, "fixturenames", ()))
            seconds = self.option.deadline + soak
            faulthandler.dump_traceback_later(seconds, file=self.stderr, exit=True)

    def _repeat(self, item: pytest.Item) -> None:
        """Only as evidence: the check has failed whatever happens here."""
        fixtures = getattr(item, "funcargs", {})
        known = item.get_closest_marker("xfail")
        if known or self.repeats >= MOST_REPEATS or NOT_REPEATED & fixtures.keys():
            return
        self.repeats += 1
        fixtures["target"].reset()
        torch.manual_seed(self.option.seed)
        try:
            item.runtest()
        except (Exception, pytest.skip.Exception, pytest.fail.Exception):
            item.stash[REPEATED] = True
        else:
            item.stash[REPEATED] = False

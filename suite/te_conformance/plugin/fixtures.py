"""The fixtures that checks are written with."""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from te_conformance.judge.measure import Expectations
from te_conformance.machine.description import Machine
from te_conformance.plugin.known_issues import is_explained
from te_conformance.plugin.selection import TARGET_NAME
from te_conformance.plugin.session import CONTEXT, plugins_of
from te_conformance.store.results import Evidence
from te_conformance.targets.base import Target

PROGRESS_EVERY_SECONDS = 10


@pytest.fixture(name=TARGET_NAME)
def unparametrized() -> None:
    """Collection replaces this with each target's name, wherever it sees `target` used."""
    pytest.fail("a check must take `target` as an argument of a pytest function", pytrace=False)


@pytest.fixture
def target(request: pytest.FixtureRequest, te_conformance_target_name: str) -> Iterator[Target]:
    chosen = request.config.stash[CONTEXT].targets[te_conformance_target_name]
    chosen.reset()
    torch.manual_seed(request.config.option.seed)  # Stochastic rounding draws from it.
    yield chosen
    chosen.reset()


@pytest.fixture
def seed(pytestconfig: pytest.Config) -> int:
    return pytestconfig.option.seed


@pytest.fixture
def expect(request: pytest.FixtureRequest) -> Expectations:
    return Expectations(partial(is_explained, request.node))


@pytest.fixture
def evidence() -> Evidence:
    return Evidence()


@pytest.fixture(scope="session")
def machine(pytestconfig: pytest.Config) -> Machine:
    return pytestconfig.stash[CONTEXT].machine


@pytest.fixture
def soak_seconds(request: pytest.FixtureRequest) -> float:
    return soak_share(request.node)


def soak_share(item: pytest.Item) -> float:
    """The soaks that run share `--soak`. `test_soak` has three modes to go through."""

    def weight(check: pytest.Item) -> int:
        soaks = "soak_seconds" in getattr(check, "fixturenames", ())
        runs = soaks and not check.get_closest_marker("skip")
        return runs * (3 if check.name.startswith("test_soak[") else 1)

    own = weight(item)
    return own and item.config.option.soak * own / sum(map(weight, item.session.items))


@pytest.fixture
def progress(request: pytest.FixtureRequest) -> Callable[[str], None]:
    """Shows a line now and then, so that a long check is not taken for a hang."""
    terminal = request.config.pluginmanager.get_plugin("terminalreporter")
    capture = request.config.pluginmanager.get_plugin("capturemanager")
    shown = time.monotonic()

    def show(message: str) -> None:
        nonlocal shown
        if terminal and time.monotonic() - shown >= PROGRESS_EVERY_SECONDS:
            shown = time.monotonic()
            with capture.global_and_fixture_disabled() if capture else nullcontext():
                terminal.write(f"\n  {request.node.name}: {message} ", flush=True)

    return show


@pytest.fixture(scope="session")
def plugins(pytestconfig: pytest.Config) -> list[str]:
    return plugins_of(pytestconfig)

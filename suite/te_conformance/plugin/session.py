"""Detects the machine and creates the targets, or refuses to start."""

import os
import socket
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import hypothesis
import pytest
from hypothesis.configuration import set_hypothesis_home_dir

from te_conformance import __version__
from te_conformance.machine import capabilities, detection, inventory, requirements
from te_conformance.machine.description import Machine
from te_conformance.option_values import gpu_count
from te_conformance.paths import CHECKS, IN_CHECKOUT, PACKAGE
from te_conformance.plugin import startup, workers
from te_conformance.report import terminal
from te_conformance.spec.grid import Row
from te_conformance.store import unsupported
from te_conformance.store.files import BadFile
from te_conformance.store.results import Setting, now
from te_conformance.store.unsupported import Unsupported
from te_conformance.targets import registry, te
from te_conformance.targets.base import Target

EXAMPLES = {"quick": 25, "full": 250}


@dataclass(frozen=True)
class RunContext:
    """The machine and the targets under test."""

    machine: Machine
    targets: dict[str, Target]
    unsupported: Unsupported

    @cached_property
    def believed(self) -> Machine:
        """TE's claim that this GPU cannot run a recipe is accepted only if it is a listed skip."""
        te = self.machine.te

        def is_listed(recipe: str, refusal: str | None) -> bool:
            return bool(refusal and self.unsupported.refuses(Row("", recipe), refusal))

        fp8 = te.fp8_refusal if is_listed("delayed", te.fp8_refusal) else None
        others = {name: text for name, text in te.recipe_refusals.items() if is_listed(name, text)}
        return replace(self.machine, te=replace(te, fp8_refusal=fp8, recipe_refusals=others))


CONTEXT = pytest.StashKey[RunContext]()
"""Absent when pytest runs only the suite's own tests."""
NOTES = pytest.StashKey[list[str]]()
"""Lines that the parts of the plugin add to the verdict."""
PROBLEMS = pytest.StashKey[list[str]]()
"""Like `NOTES`, but each fails the run."""


@pytest.hookimpl(tryfirst=True)  # Before Hypothesis and pytest-benchmark read their options.
def pytest_configure(config: pytest.Config) -> None:
    option = config.option
    startup.require_plugins(config)
    given = config.args if config.args_source == pytest.Config.ArgsSource.ARGS else [str(CHECKS)]
    config.args = list(dict.fromkeys([*given, *map(str, option.checks)]))
    config.stash[NOTES], config.stash[PROBLEMS] = [], []
    _configure_hypothesis(config)
    _write_only_to_scratch(config)
    if option.help or option.markers or (_only_own_tests(config) and not option.require):
        return
    if option.require and runs_nothing(config):
        raise pytest.UsageError("--require needs checks to pass, and this command runs none")
    workers.claim_gpu(config)
    machine = describe_machine(option.cpu)
    why_not = {name: registry.why_unavailable(name, machine) for name in option.target}
    problem = requirements.refusal(machine, why_not, option.require) or _too_few(config, machine)
    if problem:
        raise pytest.UsageError(problem)
    names = why_not or [n for n in registry.TARGETS if not registry.why_unavailable(n, machine)]
    targets = {name: registry.create(name, machine) for name in names}
    config.stash[CONTEXT] = RunContext(machine, targets, _unsupported(option.unsupported, machine))


def runs_nothing(config: pytest.Config) -> bool:
    listings = ["collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test"]
    return any(config.getoption(name, False) for name in listings)


def plugins_of(config: pytest.Config) -> list[str]:
    """Modules named with `-p`. They may set up what is tested, so child processes import them."""
    return [name for name in config.option.plugins if name in sys.modules]


def pytest_report_header(config: pytest.Config) -> list[str]:
    if CONTEXT not in config.stash:
        return []
    machine, targets = config.stash[CONTEXT].machine, config.stash[CONTEXT].targets
    capability = capabilities.dotted(machine.gpu.capability) if machine.gpu else "none"
    simulated = " (TE is simulated: its Python runs, its kernels do not)" * machine.te.simulated
    lines = [
        f"te-conformance {__version__}: level {config.option.level}, seed {config.option.seed}, "
        f"targets {', '.join(targets)}{simulated}",
        f"device: {machine.device}, compute capability {capability}",
        "stack: " + ", ".join(f"{name} {version}" for name, version in machine.stack.items()),
        "flags: " + ", ".join(f"{name}={value}" for name, value in machine.flags.items()),
        *(f"notice: {notice}" for notice in capabilities.notices(machine)),
    ]
    return terminal.wrapped(lines)


def setting_of(config: pytest.Config) -> Setting:
    machine = config.stash[CONTEXT].machine
    return Setting(
        started=now(),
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


def describe_machine(cpu_only: bool) -> Machine:
    machine = detection.detect(cpu_only)
    return replace(machine, te=te.probe(has_gpu=machine.gpu is not None))


def _unsupported(of_the_site: list[Path], machine: Machine) -> Unsupported:
    try:
        paths = [*of_the_site, unsupported.SHIPPED]
        entries = [entry for path in paths for entry in unsupported.load(path)]
    except BadFile as error:
        raise pytest.UsageError(f"unusable --unsupported file {error}") from error
    if machine.te.version is None:
        return Unsupported()
    capability = capabilities.dotted(machine.gpu.capability) if machine.gpu else None
    return Unsupported.of(entries, machine.te.version, capability, machine.cuda)


def _too_few(config: pytest.Config, machine: Machine) -> str | None:
    counts = [gpu_count(name) for name in config.option.require if name.startswith("gpus=")]
    if not counts or hasattr(config, "workerinput"):
        return None
    unreal = config.option.cpu or machine.simulated
    found = 0 if unreal else sum(not slot.lost for slot in inventory.visible())
    return f"--require gpus={max(counts)}: only {found} visible" if found < max(counts) else None


def _only_own_tests(config: pytest.Config) -> bool:
    paths = (Path(arg.partition("::")[0]).resolve() for arg in config.args)
    return IN_CHECKOUT and all(path.is_relative_to(PACKAGE.parents[1] / "tests") for path in paths)


def _configure_hypothesis(config: pytest.Config) -> None:
    hypothesis.settings.register_profile(
        "te-conformance",
        max_examples=EXAMPLES[config.option.level],
        stateful_step_count=12,
        deadline=None,  # A first call may compile a kernel.
        database=None,  # The seed replays a failure.
        derandomize=False,
        print_blob=True,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),  # They judge the host's speed.
    )
    hypothesis.settings.load_profile("te-conformance")
    if config.option.hypothesis_seed is None:
        config.option.hypothesis_seed = str(config.option.seed)


def _write_only_to_scratch(config: pytest.Config) -> None:
    """Home and the working folder may be read-only."""
    scratch = tempfile.TemporaryDirectory(prefix="te-conformance-")
    config.add_cleanup(scratch.cleanup)
    set_hypothesis_home_dir(Path(scratch.name, "hypothesis"))
    if not os.access(os.path.expanduser("~"), os.W_OK):
        os.environ.setdefault("TRITON_CACHE_DIR", f"{scratch.name}/triton")
    option = config.option
    stores = option.benchmark_save or option.benchmark_autosave
    if not stores and not isinstance(option.benchmark_compare, str):
        option.benchmark_storage = f"file://{scratch.name}/benchmarks"  # Created on every run.

"""Settles what this run is on and what it tests, or refuses to start."""

import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import hypothesis
import pytest
from hypothesis.configuration import set_hypothesis_home_dir

from te_conformance import __version__
from te_conformance.cli.values import gpu_count
from te_conformance.machine import capabilities, detection, inventory
from te_conformance.machine.description import Machine
from te_conformance.machine.install_failures import likely_cause
from te_conformance.paths import CHECKS
from te_conformance.plugin import workers
from te_conformance.targets import registry, te
from te_conformance.targets.base import Target

EXAMPLES = {"quick": 25, "full": 250}


@dataclass(frozen=True)
class RunContext:
    """The machine and the targets under test."""

    machine: Machine
    targets: dict[str, Target]


CONTEXT = pytest.StashKey[RunContext]()
"""Absent when pytest runs only the suite's own tests."""


@pytest.hookimpl(tryfirst=True)  # Before Hypothesis and pytest-benchmark read their options.
def pytest_configure(config: pytest.Config) -> None:
    if config.args_source != pytest.Config.ArgsSource.ARGS:
        config.args = [str(CHECKS)]
    _configure_hypothesis(config)
    _write_only_to_scratch(config)
    if config.option.help or config.option.markers or not any(map(_reaches_checks, config.args)):
        return
    workers.claim_gpu(config)
    machine = describe_machine(config.option.cpu)
    if problem := _refusal(machine, config.option.target, config.option.require) or _too_few(
        config, machine
    ):
        _discard_old_report(config)
        raise pytest.UsageError(problem)
    wanted = config.option.target or registry.TARGETS
    names = [name for name in wanted if not registry.why_unavailable(name, machine)]
    config.stash[CONTEXT] = RunContext(
        machine, {name: registry.create(name, machine) for name in names}
    )


def pytest_report_header(config: pytest.Config) -> list[str]:
    if CONTEXT not in config.stash:
        return []
    machine, targets = config.stash[CONTEXT].machine, config.stash[CONTEXT].targets
    capability = capabilities.dotted(machine.gpu.capability) if machine.gpu else "none"
    simulated = " (TE is simulated: its Python runs, its kernels do not)" * machine.te.simulated
    return [
        f"te-conformance {__version__}: level {config.option.level}, seed {config.option.seed}, "
        f"targets {', '.join(targets)}{simulated}",
        f"device: {machine.device}, compute capability {capability}",
        "stack: " + ", ".join(f"{name} {version}" for name, version in machine.stack.items()),
        "flags: " + ", ".join(f"{name}={value}" for name, value in machine.flags.items()),
        *(f"notice: {notice}" for notice in capabilities.notices(machine)),
    ]


def describe_machine(cpu_only: bool) -> Machine:
    machine = detection.detect(cpu_only)
    return replace(machine, te=te.probe(has_gpu=machine.gpu is not None))


def _refusal(machine: Machine, targets: list[str], required: list[str]) -> str | None:
    if machine.unusable_gpu:
        return (
            f"this machine has a GPU, but torch cannot use it: {machine.unusable_gpu}\n"
            "To test the CPU on purpose, pass --cpu."
        )
    if machine.te.import_error and (not targets or "te" in targets + required):
        return (
            f"Transformer Engine is installed but does not import: {machine.te.import_error}\n"
            f"Likely cause: {likely_cause(machine.te.import_error, machine.cuda)}.\n"
            "To test without it, pass --target torch."
        )
    reasons = {f"--target {name}": registry.why_unavailable(name, machine) for name in targets} | {
        f"--require {name}": why_not(machine)
        for name, why_not in capabilities.WHY_NOT.items()
        if name in required
    }
    return "; ".join(f"{option}: {why}" for option, why in reasons.items() if why) or None


def _too_few(config: pytest.Config, machine: Machine) -> str | None:
    counts = [gpu_count(name) for name in config.option.require if name.startswith("gpus=")]
    if not counts or hasattr(config, "workerinput"):
        return None
    unreal = config.option.cpu or machine.simulated
    found = 0 if unreal else sum(not slot.lost for slot in inventory.visible())
    return f"--require gpus={max(counts)}: only {found} visible" if found < max(counts) else None


def _discard_old_report(config: pytest.Config) -> None:
    """An earlier run's green page must not pass for this run's."""
    for name in ("results.json", "summary.md", "report.html") if config.option.report else ():
        with suppress(OSError):
            (config.option.report / name).unlink()


def _reaches_checks(arg: str) -> bool:
    path = Path(arg.partition("::")[0]).resolve()
    return not path.exists() or path.is_relative_to(CHECKS) or CHECKS.is_relative_to(path)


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

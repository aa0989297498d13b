"""Gives each check its targets and markers, then drops or skips what does not apply."""

import dataclasses
import math
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from te_conformance.machine.capabilities import skip_reason
from te_conformance.machine.description import Machine
from te_conformance.paths import CHECKS
from te_conformance.plugin.session import CONTEXT, RunContext
from te_conformance.spec import ModuleSpec, Precision, Recipe
from te_conformance.targets import base

DEFINED = pytest.StashKey[list[pytest.Item]]()
"""Every collected check, also those of another level or device."""


def is_check(item: pytest.Item) -> bool:
    return item.path.resolve().is_relative_to(CHECKS)


def parameters(item: pytest.Item) -> dict[str, object]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def pytest_make_parametrize_id(val: object) -> str | None:
    return str(val) if dataclasses.is_dataclass(val) else None


@pytest.hookimpl(tryfirst=True)  # So that every id starts with the target.
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "target" in metafunc.fixturenames and is_check(metafunc.definition):
        metafunc.parametrize("target", list(metafunc.config.stash[CONTEXT].targets), indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    """Drops checks before pytest counts them."""
    report, config = (yield), collector.config
    checks = [node for node in report.result if isinstance(node, pytest.Item) and is_check(node)]
    if checks:
        config.stash.setdefault(DEFINED, []).extend(checks)
        admitted = [c for c in checks if _admit(c, config.stash[CONTEXT], config.option.level)]
        report.result = _targets_together(admitted)
    return report


def _targets_together(checks: list[pytest.Item]) -> list[pytest.Item]:
    """Each case runs on all targets in a row, so that they share its references."""
    cases: dict[str, list[pytest.Item]] = {}
    for check in checks:
        case = check.name.replace(f"[{parameters(check)['target']}", "[", 1)
        cases.setdefault(case, []).append(check)
    return [check for on_targets in cases.values() for check in on_targets]


def _admit(item: pytest.Item, context: RunContext, level: str) -> bool:
    target = context.targets[str(parameters(item)["target"])]
    if target.name == "te":
        item.add_marker("te")
    for value in parameters(item).values():
        for marker in _implied_markers(value):
            item.add_marker(marker)

    sized_for_gpus = any(marker.args[0] == "cuda" for marker in item.iter_markers("only_on"))
    if sized_for_gpus or (target.name == "te" and not context.machine.te.simulated):
        item.add_marker("gpu")

    markers = {marker.name for marker in item.iter_markers()}
    if "full" in markers and level != "full":
        return False
    if not all(_is_on(context.machine, *m.args, **m.kwargs) for m in item.iter_markers("only_on")):
        return False
    lacking = base.lacking(
        target, (need for uses in item.iter_markers("uses") for need in uses.args)
    )
    if target.name != "te" and (lacking or "te" in markers):
        return False
    # What the subject cannot do is worth a line in the verdict.
    reason = f"this TE lacks {', '.join(sorted(lacking))}" if lacking else None
    if reason := skip_reason(context.machine, markers) or reason:
        item.add_marker(pytest.mark.skip(reason=reason))
    return True


def _is_on(machine: Machine, device: str, gib: tuple[float, float] = (0, math.inf)) -> bool:
    if machine.gpu is None:
        return device == "cpu"
    return device == "cuda" and gib[0] <= machine.gpu.memory / 2**30 < gib[1]


def _implied_markers(value: object) -> Iterator[pytest.MarkDecorator]:
    """Parameters say what a check needs, so that no gate can be forgotten."""
    if isinstance(value, Recipe):
        yield from (pytest.mark.fp8, pytest.mark.quantized, pytest.mark.uses(value.scaling))
        if value.blocks:
            yield getattr(pytest.mark, value.scaling)
    elif isinstance(value, ModuleSpec):
        yield pytest.mark.uses.with_args(type(value))
    elif dataclasses.is_dataclass(value):
        if isinstance(value, Precision) and value.dtype_name == "bf16":
            yield pytest.mark.bf16
        for field in dataclasses.fields(value):
            yield from _implied_markers(getattr(value, field.name))

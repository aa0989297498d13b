"""Gives each check its targets and markers, then drops or skips what does not apply."""

import dataclasses
import math
import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from te_conformance.machine.capabilities import skip_reason
from te_conformance.machine.description import Machine
from te_conformance.paths import CHECKS
from te_conformance.plugin.session import CONTEXT, NOTES
from te_conformance.spec import ModuleSpec, Precision, Recipe
from te_conformance.spec.grid import Row
from te_conformance.spec.ids import parameter_id
from te_conformance.spec.models import NamedRow, Sized
from te_conformance.spec.te_names import RECIPE_CLASSES
from te_conformance.targets import base

TARGET_NAME = "te_conformance_target_name"
"""The parameter behind the `target` fixture."""
DEFINED = pytest.StashKey[list[pytest.Item]]()
"""Every collected check, also those of another level or device."""
STOCK = {"test_numerics.py", "test_training_size.py", "grid", "benchmark"}
"""The files and markers of the checks that a model's own layers replace."""


def is_check(item: pytest.Item) -> bool:
    """Whether it uses our `target` fixture. Another fixture of that name does not count."""
    return TARGET_NAME in parameters(item)


def is_custom(item: pytest.Item) -> bool:
    return not item.path.resolve().is_relative_to(CHECKS)


def target_of(item: pytest.Item) -> base.Target:
    return item.config.stash[CONTEXT].targets[str(parameters(item)[TARGET_NAME])]


def parameters(item: pytest.Item) -> dict[str, object]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def pytest_make_parametrize_id(val: object) -> str | None:
    return parameter_id(val)


@pytest.hookimpl(tryfirst=True)  # So that every id starts with the target.
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if TARGET_NAME not in metafunc.fixturenames:
        return
    if CONTEXT not in metafunc.config.stash:
        pytest.fail("tests/ is for the suite's own tests; run checks with --checks", pytrace=False)
    metafunc.parametrize(TARGET_NAME, list(metafunc.config.stash[CONTEXT].targets))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    """Drops checks of another level, device or target before pytest counts them."""
    report, config = (yield), collector.config
    if isinstance(collector, pytest.Module | pytest.Class):
        checks = [node for node in report.result if is_check(node)]
        config.stash.setdefault(DEFINED, []).extend(checks)
        others = [node for node in report.result if not is_check(node)]
        report.result = others + _targets_together([check for check in checks if _admit(check)])
    return report


@pytest.hookimpl(wrapper=True)  # Around -k and -m.
def pytest_collection_modifyitems(
    session: pytest.Session, items: list[pytest.Item]
) -> Generator[None, None, None]:
    admitted = [item for item in items if is_check(item)]
    _refuse_equal_names(admitted)
    yield
    if not session.testsfailed:  # A file that does not import has its own error.
        _account_for_each_path(session.config, admitted, list(filter(is_check, items)))


def _refuse_equal_names(checks: list[pytest.Item]) -> None:
    first_named: dict[str, pytest.Item] = {}
    for check in checks:
        first = first_named.setdefault(check.name, check)
        if (first.path, first.nodeid) != (check.path, check.nodeid):
            raise pytest.UsageError(
                f"two checks are named {check.name}, in {first.path} and {check.path}; "
                "reports and known issues know a check by its name alone, so rename one"
            )


def _account_for_each_path(
    config: pytest.Config, admitted: list[pytest.Item], selected: list[pytest.Item]
) -> None:
    """A user's checks never drop out unmentioned, and those named by --checks are required."""
    defined, for_this_run, running = (
        {file.resolve() for file in {check.path for check in checks}}
        for checks in (config.stash.get(DEFINED, []), admitted, selected)
    )

    def why_none_runs(path: Path) -> str | None:
        if any(file.is_relative_to(path) for file in running):
            return None
        if not any(file.is_relative_to(path) for file in for_this_run):
            return "is for this level, device and target"
        return "is selected; -m takes only checks that have its markers, such as pytest.mark.fp8"

    for named in (path for path in config.option.checks if path.exists()):
        if not any(file.is_relative_to(named.resolve()) for file in defined):
            raise pytest.UsageError(
                f"--checks={named} holds no check: a test that uses the `target` fixture, "
                "which in a folder must be in a file named test_*.py"
            )
        if why := why_none_runs(named.resolve()):
            raise pytest.UsageError(f"no check in --checks={named} {why}")
    for file in sorted(file for file in defined if not file.is_relative_to(CHECKS)):
        if why := why_none_runs(file):
            config.stash[NOTES].append(f"no check in {os.path.relpath(file)} {why}")


def _targets_together(checks: list[pytest.Item]) -> list[pytest.Item]:
    """Each case runs on all targets in a row, so that they share its references."""
    cases: dict[str, list[pytest.Item]] = {}
    for check in checks:
        case = check.name.replace(f"[{parameters(check)[TARGET_NAME]}", "[", 1)
        cases.setdefault(case, []).append(check)
    return [check for on_targets in cases.values() for check in on_targets]


def _admit(item: pytest.Item) -> bool:
    context, level, target = item.config.stash[CONTEXT], item.config.option.level, target_of(item)
    if target.name == "te":
        item.add_marker("te")
    specs = [spec for value in parameters(item).values() for spec in _specs_in(value)]
    for marker in (marker for spec in specs for marker in _implied_markers(spec)):
        item.add_marker(marker)
    # Only a precision can tell a BF16 control from the FP8 checks that share its marker.
    if item.get_closest_marker("fp8") and not any(isinstance(s, Precision) for s in specs):
        item.add_marker("quantized")

    sized_for_gpus = any(marker.args[0] == "cuda" for marker in item.iter_markers("only_on"))
    if sized_for_gpus or (target.name == "te" and not context.machine.te.simulated):
        item.add_marker("gpu")

    markers = {marker.name for marker in item.iter_markers()}
    if "full" in markers and level != "full":
        return False
    if not is_custom(item) and not _suits_the_model(item, markers):
        return False
    if any(target.name not in marker.args for marker in item.iter_markers("only_for")):
        return False
    if "native" in markers and markers & target.emulated:
        return False
    if not all(_is_on(context.machine, *m.args, **m.kwargs) for m in item.iter_markers("only_on")):
        return False
    lacking = base.lacking(
        target, (need for uses in item.iter_markers("uses") for need in uses.args)
    )
    if target.name != "te" and (lacking or "te" in markers):
        return False
    # What the subject cannot do is worth a line in the verdict. Unlisted, the check runs.
    listed = [n for n in map(RECIPE_CLASSES.get, lacking) if n and context.unsupported.lacks(n)]
    reason = f"this TE lacks {', '.join(listed)}" if listed else None
    if reason := skip_reason(context.believed, markers) or reason:
        item.add_marker(pytest.mark.skip(reason=reason))
    return True


def _suits_the_model(item: pytest.Item, markers: set[str]) -> bool:
    option = item.config.option
    if markers & {"model", "upgrade"}:  # Without a case, pytest leaves one with a placeholder.
        return any(isinstance(value, Sized | Row | NamedRow) for value in parameters(item).values())
    replaced = option.model and STOCK & {item.path.name, *markers}
    return not replaced or parameters(item).get("row") in option.row


def _is_on(machine: Machine, device: str, gib: tuple[float, float] = (0, math.inf)) -> bool:
    if machine.gpu is None:
        return device == "cpu"
    return device == "cuda" and gib[0] <= machine.gpu.memory / 2**30 < gib[1]


def _specs_in(value: object) -> Iterator[object]:
    if isinstance(value, Row):
        value = value.precision
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield value
        for field in dataclasses.fields(value):
            yield from _specs_in(getattr(value, field.name))


def _implied_markers(spec: object) -> Iterator[pytest.MarkDecorator]:
    """Parameters say what a check needs, so that no gate can be forgotten."""
    if isinstance(spec, Recipe):
        yield from (pytest.mark.fp8, pytest.mark.quantized, pytest.mark.uses(spec.scaling))
        if spec.blocks:
            yield getattr(pytest.mark, spec.scaling)
        if spec.te_only:
            yield pytest.mark.te
    elif isinstance(spec, ModuleSpec):
        yield pytest.mark.uses.with_args(type(spec))
    elif isinstance(spec, Precision) and spec.dtype_name == "bf16":
        yield pytest.mark.bf16

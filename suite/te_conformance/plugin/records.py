"""Turns each finished check into a record, for the verdict and the report."""

import math
import os
import shlex
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from te_conformance.judge.measure import Expectations, Measure
from te_conformance.machine import requirements
from te_conformance.paths import CHECKS, RUN_INI
from te_conformance.plugin.baselines import BASELINES
from te_conformance.plugin.known_issues import evidence_of
from te_conformance.plugin.options import SUBJECTS
from te_conformance.plugin.reproducers import with_reproducer
from te_conformance.plugin.safety import REPEATED
from te_conformance.plugin.selection import is_check, is_custom, parameters, target_of
from te_conformance.store.results import CRASH, CUSTOM, Check, Measured, Outcome

KINDS = [*SUBJECTS, "benchmark"]
PLUGIN = "te_conformance.plugin"
CLOSEST_MEASURES = 3
MESSAGE_CHARACTERS = 4000


@pytest.hookimpl(wrapper=True, tryfirst=True)  # Outermost, so that it sees the final outcome.
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, Any]:
    report = yield
    if is_check(item) and (report.when == "call" or not report.passed):
        check = _record(item, call, report)
        if report.failed and report.when == "call" and item.config.option.report:
            report.reproducer, check = with_reproducer(item, check.model_copy(deep=True))
        # As plain data, they also arrive from xdist's workers.
        report.check = check.model_dump_json()
        report.shown = requirements.shown_by(check.target, _markers(item), bool(check.emulated))
        report.traceback = report.longreprtext if report.failed else ""
        if report.failed and hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("to rerun", check.rerun)
    return report


def check_in(report: pytest.TestReport) -> Check | None:
    if hasattr(report, "check"):
        return Check.model_validate_json(report.check)
    if report.when not in ("setup", "call", "teardown"):  # Its xdist worker crashed.
        name, target, rest = _split(report.nodeid.rpartition("::")[2])
        stock = CHECKS / Path(report.nodeid.partition("::")[0]).name
        crash = {
            "kind": CRASH if stock.is_file() and f"def {name}(" in stock.read_text() else CUSTOM,
            "outcome": "failed",
            "seconds": 0,
            "message": str(report.longrepr),
        }
        return Check.model_validate({"name": name, "target": target, "parameters": rest} | crash)
    return None


def _record(item: pytest.Item, call: pytest.CallInfo[None], report: Any) -> Check:
    markers, target = _markers(item), target_of(item)
    fixtures = getattr(item, "funcargs", None) or {}
    name, _, rest = _split(item.name)
    outcome: Outcome = report.outcome
    message = ""
    if report.skipped and hasattr(report, "wasxfail"):
        outcome, message = "xfailed", report.wasxfail
    elif hasattr(report, "wasxfail"):
        message = f"an expected failure did not show here: {report.wasxfail}"
    elif report.skipped:
        message = report.longrepr[2].removeprefix("Skipped: ")
    elif report.failed:
        message = call.excinfo.exconly(tryshort=True) if call.excinfo else str(report.longrepr)
    message = message.removeprefix("AssertionError: ")[:MESSAGE_CHARACTERS]
    return Check(
        name=name,
        target=target.name,
        parameters=rest,
        kind=CUSTOM if is_custom(item) else next(kind for kind in KINDS if kind in markers),
        quantized="quantized" in markers,
        emulated=sorted(markers & target.emulated),
        outcome=outcome,
        seconds=round(report.duration, 3),
        message="\n".join([message, *getattr(report, "remarks", [])]),
        rerun=_rerun(item) if report.failed else "",
        repeated=item.stash.get(REPEATED, None),
        measures=_measures(fixtures.get("expect", Expectations())),
        evidence=evidence_of(item),
    )


def _markers(item: pytest.Item) -> set[str]:
    return {marker.name for marker in item.iter_markers()}


def _split(name: str) -> tuple[str, str, str]:
    function, _, identity = name.removesuffix("]").partition("[")
    target, _, rest = identity.partition("-")
    return function, target, rest


def _measures(expect: Expectations) -> list[Measured]:
    """Counts come last: one that is exactly as it must be would use all of its limit."""
    ranked = sorted(
        expect.closest.values(), key=lambda m: (m.passed and m.got.is_integer(), -m.used)
    )
    return [_stored(m) for i, m in enumerate(ranked) if i < CLOSEST_MEASURES or not m.passed]


def _stored(measure: Measure) -> Measured:
    got, used = (
        float(f"{x:.6g}") if math.isfinite(x) else None for x in (measure.got, measure.used)
    )
    return Measured(
        subject=measure.subject,
        got=got,
        allowed=measure.allowed,
        used=used,
        passed=measure.passed,
        where="" if measure.passed else measure.where,
    )


def _rerun(item: pytest.Item) -> str:
    """Keeps every option that can change the outcome."""
    option, fixtures = item.config.option, getattr(item, "fixturenames", ())
    command = shlex.split(os.environ.get("TE_CONFORMANCE_COMMAND", "pytest"))
    plugins = [name for name in option.plugins if name != "no:cacheprovider"]
    if is_custom(item):
        command.append("::".join([os.path.relpath(item.path), item.nodeid.partition("::")[2]]))
        plugins.append(PLUGIN)  # A checkout's conftest does not reach a file outside it.
    else:
        command += ["-k", item.name]
    command += [f"--level={option.level}", f"--seed={option.seed}"]
    named = bool(option.target) or "replayed_layer" in fixtures  # A replay would also require `te`.
    command += [f"--target={target_of(item).name}"] * named + ["--cpu"] * option.cpu
    command += [f"--known-issues={path}" for path in option.known_issues]
    command += [f"--unsupported={path}" for path in option.unsupported]
    if item.get_closest_marker("model"):
        command += [f"--model={path}" for path in option.model]
    if "recorded_layer" in fixtures:
        command.append(f"--record={option.record}")
    if "replayed_layer" in fixtures:
        command.append(f"--replay={option.replay}")
    if "row" in fixtures and option.row:
        command.append(f"--row={parameters(item)['row']}")
    if "timed" in fixtures:
        command += item.config.stash[BASELINES].options
    if "soak_seconds" in fixtures:
        command += [f"--soak={max(1, option.soak):.0f}s"]
    built_in = {PLUGIN} if item.config.inipath == RUN_INI else set()
    return shlex.join(command + [f"-p{p}" for p in dict.fromkeys(plugins) if p not in built_in])

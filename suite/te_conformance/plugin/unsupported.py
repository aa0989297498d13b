"""Skips what TE is listed not to support. Whatever else it lacks or refuses is a failure."""

from collections.abc import Generator
from functools import cache
from typing import Any

import pytest

from te_conformance.judge.measure import Expectations
from te_conformance.known_issues.stacks import Stack
from te_conformance.machine.capabilities import dotted
from te_conformance.plugin.known_issues import add_remarks
from te_conformance.plugin.selection import is_check, is_custom, parameters, target_of
from te_conformance.plugin.session import CONTEXT
from te_conformance.spec.grid import Row, committed
from te_conformance.store import known_issues, unsupported
from te_conformance.store.unsupported import NEWEST, Unsupported
from te_conformance.targets.base import Declined, Missing

WORKED = f"No listed reason explains it: this worked in TE {dotted(NEWEST)} (on simulated kernels)."
HOW_TO_LIST = "If this build of TE leaves it out on purpose, list it with --unsupported=FILE."


@pytest.fixture(scope="session", name="unsupported")
def applying_entries(pytestconfig: pytest.Config) -> Unsupported:
    return pytestconfig.stash[CONTEXT].unsupported


def reason_to_skip(item: pytest.Item, error: Exception) -> str | None:
    if isinstance(error, Declined):
        return str(error)
    # What TE refuses of a user's model, it refuses of the user's job.
    if target_of(item).name != "te" or item.get_closest_marker("model"):
        return None
    listed = item.config.stash[CONTEXT].unsupported
    if isinstance(error, Missing):
        return str(error) if listed.lacks(error.name) else None
    if "grid" in getattr(item, "fixturenames", ()):  # It has looked up each of its rows.
        return None
    row = parameters(item).get("layer")
    places: list[str | Row] = [item.name, row] if isinstance(row, Row) else [item.name]
    refused = any(listed.refuses(place, f"{type(error).__name__}: {error}") for place in places)
    return f"TE refuses it: {str(error).strip().splitlines()[-1]}" if refused else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, Any]:
    report = yield
    raised = report.failed and call.excinfo and call.excinfo.errisinstance(Exception)
    if raised and is_check(item) and _could_not_run(item) and _ran_on_the_newest(item):
        add_remarks(report, "not a skip", [WORKED, HOW_TO_LIST])
    return report


def _could_not_run(item: pytest.Item) -> bool:
    """Whether the check ended in an exception, and not by missing a limit."""
    expect = (getattr(item, "funcargs", None) or {}).get("expect", Expectations())
    return all(measure.passed for measure in expect.closest.values())


def _ran_on_the_newest(item: pytest.Item) -> bool:
    """Our own cases pass there, but for those that are listed and those that need real kernels."""
    given, markers = parameters(item), {marker.name for marker in item.iter_markers()}
    if target_of(item).name != "te" or is_custom(item) or "backend" in given:
        return False
    if markers & {"model", "upgrade", "only_on"} or "layer" in given:
        return False
    matches, listed = _listed_for_the_newest()
    if isinstance(row := given.get("row"), Row):
        known = any(m.culprits(row.module, row.recipe, row.names) is not None for m in matches)
        return row in committed() and not (known or listed.refusals(row))
    known = any(match.covers(item.name) for match in matches if match.check)
    return not (known or listed.refusals(item.name) or "grid" in getattr(item, "fixturenames", ()))


@cache  # A broken TE fails hundreds of checks.
def _listed_for_the_newest() -> tuple[list[known_issues.Match], Unsupported]:
    issues = Stack(dotted(NEWEST), capability="9.0").listed(known_issues.shipped())
    matches = [match for issue in issues if not issue.harmless for match in issue.match]
    return matches, Unsupported.of(unsupported.load(unsupported.SHIPPED), dotted(NEWEST))

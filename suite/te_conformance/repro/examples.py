"""Finds the case that a site's known issue gives as its example."""

import contextlib
import io
from dataclasses import replace
from functools import cache

import pytest

from te_conformance.paths import CHECKS, RUN_INI
from te_conformance.repro.scripts import FailedCheck, NoScript, script
from te_conformance.spec.grid import Row
from te_conformance.spec.ids import parameter_id
from te_conformance.store.known_issues import Issue, Match


def reproducer(issue: Issue) -> str:
    if not issue.example:
        raise NoScript("its entry gives no `example`")
    case = case_of(issue.example)
    symptom = next((match.symptom for match in issue.match if shows_in(match, issue.example)), "")
    return script(replace(case, failure=symptom), [issue.summary, f"FailedCheck: {issue.example}"])


def shows_in(match: Match, example: str) -> bool:
    if example.startswith("test_"):
        return match.covers(example)
    row = Row.parse(example)
    return match.culprits(row.module, row.recipe, row.names) is not None


def case_of(example: str) -> FailedCheck:
    """`example` is the full name of a check on `te`, or a row of the grid."""
    if not example.startswith("test_"):
        try:
            return FailedCheck("test_grid", {"row": Row.parse(example)})
        except ValueError as error:
            raise NoScript(str(error)) from None
    if example not in (cases := collected()):
        raise NoScript(f"there is no check {example}")
    return cases[example]


@cache
def collected() -> dict[str, FailedCheck]:
    """The cases of all checks, whatever this machine can run. It needs torch, not TE."""
    options = ["--collect-only", "--noconftest", "-pno:cacheprovider", "-Wignore", f"-c{RUN_INI}"]
    collector, output = _Collector(), io.StringIO()
    with contextlib.redirect_stdout(output):
        if pytest.main([*options, str(CHECKS)], [collector]):
            raise NoScript(f"the checks do not load:\n{output.getvalue()}")
    return collector.cases


class _Collector:
    def __init__(self) -> None:
        self.cases: dict[str, FailedCheck] = {}

    def pytest_configure(self, config: pytest.Config) -> None:
        config.option.row = []

    def pytest_make_parametrize_id(self, val: object) -> str | None:
        return parameter_id(val)

    def pytest_itemcollected(self, item: pytest.Function) -> None:
        if item.get_closest_marker("model"):  # Its cases come from a user's file.
            return
        spec = getattr(item, "callspec", None)
        name = f"{item.originalname}[te{f'-{spec.id}' if spec else ''}]"
        self.cases[name] = FailedCheck(item.originalname, spec.params if spec else {})

"""Failures shrink, and neither a known issue nor a refusal hides another."""

import re
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from te_conformance.judge.measure import Measure
from te_conformance.known_issues.excuses import Excuses
from te_conformance.known_issues.stacks import Stack
from te_conformance.report.causes import cause_of
from te_conformance.spec.grid import Row
from te_conformance.store.known_issues import Issue, Match
from te_conformance.store.results import Check
from te_conformance.store.unsupported import Entry, Unsupported
from te_conformance.targets.base import Missing
from te_conformance.workloads.grid import pairs, search
from te_conformance.workloads.grid.training import Trace

ROW = Row.parse("Linear-current-bias:False+name:block+no_grad+resume+tied_weights")
TARGET = SimpleNamespace(device=torch.device("cpu"), repeatable=nullcontext)
LISTED = Unsupported((Entry(lacks=["it"]), Entry(options=["no_grad", "resume"], message="no$")))


def excuses(*issues):
    return Excuses(issues, Stack("2.21"), scripts=None)


@pytest.fixture
def examine(monkeypatch):
    def with_faults(faults, *issues, row=ROW):
        """`faults` maps options, joined by spaces, to an exception or to what they make wrong."""

        def judge(target, row, seed):
            met = [f for words, f in faults.items() if {row.recipe, *row.names} >= {*words.split()}]
            if error := next((fault for fault in met if isinstance(fault, Exception)), None):
                raise error
            return [Measure("fine", 0, "", high=0), *(Measure(f, 1, "", high=0) for f in met)]

        monkeypatch.setattr(search, "judge_row", judge)
        monkeypatch.setattr(search, "judge_repeat", lambda *args: [])
        return search.Search(TARGET, 0, excuses(*issues), LISTED).examine(row)

    return with_faults


def issue(*options, symptom="", **fields):
    return Issue(id="a", title="b", match=[Match(options=options, symptom=symptom)], **fields)


@pytest.mark.parametrize("fault", ["output", KeyError("deep inside")])
def test_a_failure_shrinks_to_the_fewest_options(examine, fault):
    failure = examine({"no_grad tied_weights": fault}).failure
    assert failure.endswith("--row=Linear-current-no_grad+tied_weights")


def test_an_implied_option_is_named_when_it_is_enough(examine):
    row = Row.parse("Linear-current-forwards_first")
    assert examine({"microbatches": "output"}, row=row).failure.endswith("current-microbatches")


def test_a_known_fault_excuses_only_its_symptom(examine):
    known = issue("resume", symptom="output")
    assert examine({"resume": "output"}, known).failure is None
    assert "gradient" in examine({"resume": "gradient"}, known).failure


@pytest.mark.parametrize("hidden", ["no_grad bias:False", "resume name:block"])
@pytest.mark.parametrize("error", [KeyError("known"), NotImplementedError("no"), Missing("it")])
def test_what_a_row_could_not_reach_is_run_without_the_cause(examine, error, hidden):
    known = issue("no_grad", "resume", symptom="KeyError")
    alone = examine({"no_grad resume": error}, known)
    assert (alone.failure, len(alone.known + alone.refusals)) == (None, 1)
    assert "output" in examine({"no_grad resume": error, hidden: "output"}, known).failure


@pytest.mark.parametrize(
    ("where", "error", "message"),
    [
        ("current resume", NotImplementedError("no"), "NotImplementedError: no"),
        ("no_grad resume", ValueError("not supported"), "ValueError: not supported"),
        ("no_grad resume", Missing("that"), "this TE lacks that"),
    ],
)
def test_what_is_not_listed_fails_in_whatever_words(examine, where, error, message):
    assert examine({where: error}).failure.startswith(message)


@pytest.mark.parametrize("repeats", [True, False])
def test_kernels_that_do_not_repeat_are_a_cause_of_their_own(monkeypatch, repeats):
    errors = iter([] if repeats else range(1, 100))

    def training(target, row, seed, accumulate=True):
        error = 2**-10 * next(errors, "resume" in row.names)
        trace = Trace({"output": torch.ones(4) + error})
        return SimpleNamespace(run=lambda: trace, trace=trace)

    monkeypatch.setattr(pairs, "Training", training)
    monkeypatch.setattr(pairs, "_against_the_reference", lambda *args: [])
    failure = search.Search(TARGET, 0, excuses(), LISTED).examine(ROW).failure
    assert "allowed at most 0" in failure
    assert re.search(r"the two runs are 0.0009\d of their norm apart", failure)
    assert ("--row=Linear-current-resume" in failure) == repeats
    check = Check(
        name="a",
        target="te",
        parameters="",
        kind="grid",
        outcome="failed",
        seconds=0,
        message=failure,
    )
    assert cause_of(check, [check]).likely.startswith("kernels that do not repeat") != repeats


def test_a_fatal_fault_is_never_run(examine):
    found = examine({"resume": KeyError("it ran")}, issue("resume", symptom="x", fatal=True))
    assert (found.failure, len(found.known)) == (None, 1)

"""Failures shrink, and neither a known fault nor a refusal hides another."""

from types import SimpleNamespace

import pytest
import torch

from te_conformance.judge.measure import Measure
from te_conformance.spec.grid import Row
from te_conformance.store.known_issues import Issue, Match
from te_conformance.targets.base import Unavailable
from te_conformance.workloads import grid_search

ROW = Row.parse("Linear-current-bias:False+name:block+no_grad+resume+tied_weights")
TARGET = SimpleNamespace(
    device=torch.device("cpu"), is_refusal=lambda error: isinstance(error, NotImplementedError)
)


@pytest.fixture
def examine(monkeypatch):
    def with_faults(faults, *issues, row=ROW):
        """`faults` maps options, joined by spaces, to an exception or to what they make wrong."""

        def judge(target, row, seed):
            met = [f for words, f in faults.items() if {row.recipe, *row.names} >= {*words.split()}]
            if error := next((fault for fault in met if isinstance(fault, Exception)), None):
                raise error
            return [Measure("fine", 0, "", high=0), *(Measure(f, 1, "", high=0) for f in met)]

        monkeypatch.setattr(grid_search, "judge_row", judge)
        return grid_search.Search(TARGET, 0, list(issues)).examine(row)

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
@pytest.mark.parametrize("error", [KeyError("known"), NotImplementedError("no"), Unavailable("it")])
def test_what_a_row_could_not_reach_is_run_without_the_cause(examine, error, hidden):
    known = issue("no_grad", "resume", symptom="KeyError")
    alone = examine({"no_grad resume": error}, known)
    assert (alone.failure, len(alone.known + alone.refusals)) == (None, 1)
    assert "output" in examine({"no_grad resume": error, hidden: "output"}, known).failure


def test_refusing_an_option_by_itself_is_a_failure(examine):
    assert "TE refuses it: no" in examine({"resume": NotImplementedError("no")}).failure
    assert examine({"current resume": NotImplementedError("no")}).refusals == ["TE refuses it: no"]


def test_a_fatal_fault_is_never_run(examine):
    found = examine({"resume": KeyError("it ran")}, issue("resume", symptom="x", fatal=True))
    assert (found.failure, len(found.known)) == (None, 1)

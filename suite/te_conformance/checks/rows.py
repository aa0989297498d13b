"""Turns what the rows of the grid showed into the outcome of a check."""

import pytest

from te_conformance.judge.measure import SHOWN, Expectations
from te_conformance.spec.grid import Row
from te_conformance.store.results import Evidence
from te_conformance.workloads.grid.search import Search


class Grid:
    def __init__(self, search: Search, expect: Expectations, evidence: Evidence) -> None:
        self.search, self.expect, self.evidence = search, expect, evidence

    def __call__(self, *rows: Row, results_only: bool = False, of_a_job: bool = False) -> None:
        """With `results_only`, a known issue that only costs time does not show.

        A row `of_a_job` must run, so even a listed refusal fails it.
        """
        __tracebackhide__ = True
        found = [self.search.examine(row) for row in rows]
        measures = [measure for findings in found for measure in findings.measures]
        if failure := next((findings.failure for findings in found if findings.failure), None):
            self.expect.record(*measures)
            raise AssertionError(failure)
        refusals = [refusal for findings in found for refusal in findings.refusals]
        if refusals and of_a_job:
            raise AssertionError(f"your job cannot run on this TE: {refusals[0]}")
        known = [issue for f in found for issue in f.known if not (results_only and issue.harmless)]
        if known:
            pytest.xfail(self.search.excuses.recorded(known, self.evidence))
            # Under --runxfail that call returns.
            raise AssertionError("\n".join([text for f in found for text in f.excused][:SHOWN]))
        if refusals:
            pytest.skip(refusals[0])
        self.expect(*(measure for measure in measures if measure.passed))  # The rest are excused.

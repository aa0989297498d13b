"""Makes the reproducer of a failed check, and gives it out only if it shows the failure here."""

import re
from collections.abc import Callable
from contextlib import suppress

from te_conformance.judge.comparisons import Comparison, listening
from te_conformance.judge.measure import Measure
from te_conformance.repro import rows
from te_conformance.repro.calls import Call
from te_conformance.repro.script import NoScript, Script
from te_conformance.repro.spy import Spy
from te_conformance.spec.grid import Row
from te_conformance.spec.models import SizedRow
from te_conformance.targets.base import Parts, Target
from te_conformance.workloads.grid.pairs import judge_row

# Hypothesis misses a limit many times while it shrinks. The last misses are the smallest.
MOST_MISSES = 12


def reproducer(target: Target, seed: int, failure: str, run_check: Callable[[], object]) -> Script:
    """`run_check` fails again, with the message `failure`."""
    smallest = re.search(r"--row=(\S+)$", failure, re.MULTILINE)
    if not (smallest and isinstance(target, Parts)):
        return _of_a_call(target, failure, run_check)
    row: Row = SizedRow.parse(smallest[1])
    if row.names == row.plain.names:  # Only the reference can say what is right.
        return _of_a_call(target, failure, lambda: list(judge_row(target, row, seed)))
    script = rows.script(row)
    with target.repeatable({}):
        target.reset()
        ending = script.ending()
    if isinstance(ending, SystemExit) or (ending and type(ending).__name__ in failure):
        return script
    raise NoScript("a short training with these options does not show it")


def _of_a_call(target: Target, failure: str, run_check: Callable[[], object]) -> Script:
    spy = Spy(target)
    misses: list[tuple[Measure, Comparison, list[Call]]] = []

    def note(measure: Measure, comparison: Comparison) -> None:
        if measure.subject in failure:
            misses.append((measure, comparison, spy.suspects()))
            del misses[:-MOST_MISSES]

    with spy.watching(), listening(note), suppress(Exception):
        run_check()
    for measure, comparison, calls in reversed(misses):
        for call in calls:
            target.reset()
            script = call.judged(measure, comparison)
            target.reset()
            if script and isinstance(script.ending(), SystemExit):
                return script
    for call in spy.suspects():
        if call.raised and type(call.raised).__name__ in failure:
            target.reset()
            if type((script := call.script()).ending()) is type(call.raised):
                return script
    raise NoScript("no single call, made again on its saved inputs, shows it")

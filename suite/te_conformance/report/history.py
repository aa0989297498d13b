"""What changed over two or more runs, oldest first. The last one is judged."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from te_conformance.report import outcomes, trends
from te_conformance.report.accepting import Accepted
from te_conformance.report.changes import Changes, Finding, Report
from te_conformance.report.nights import Night


def compare(nights: Sequence[Night], accept: Sequence[str] = ()) -> Changes:
    accepted = Accepted(accept, nights)
    timings, about_timings = trends.judge(nights, accepted)
    findings = [
        *_order(nights),
        *accepted.findings(),
        *_ending(nights),
        *outcomes.findings(nights, accepted),
        *about_timings,
    ]
    reports = [_report(before, night) for before, night in pairwise([nights[0], *nights])]
    return Changes(reports=reports, findings=findings, timings=timings)


def _order(nights: Sequence[Night]) -> Iterator[Finding]:
    swapped = [(a, b) for a, b in pairwise(nights) if a.setting.started > b.setting.started]
    if swapped:
        (newer, older), last = swapped[0], nights[-1]
        newest = max(reversed(nights), key=lambda night: night.setting.started)
        text = f"the reports are out of order: {newer.name} is given before the older {older.name}"
        text += f". {last.name} is judged, though {newest.name} is the newest" * (
            newest is not last
        )
        yield Finding(kind="order", text=f"{text}. --by-time sorts them")


def _ending(nights: Sequence[Night]) -> Iterator[Finding]:
    *_, before, last = nights
    if last.status != "passed":
        during = f" during {', '.join(last.running)}" * bool(last.running)
        worse = last.status != "failed" or before.status == "passed"
        text = f"{last.name} ended as {last.status}{during}"
        yield Finding(kind="ending", text=text, regression=worse, since=last.name)


def _report(previous: Night, night: Night) -> Report:
    before, after = (
        n.stack | {"seed": str(n.setting.seed), "level": n.setting.level} for n in (previous, night)
    )
    changed = {
        fact: (before.get(fact), after.get(fact))
        for fact in before | after
        if before.get(fact) != after.get(fact)
    }
    started = night.setting.started
    return Report(name=night.name, started=started, status=night.status, changed=changed)

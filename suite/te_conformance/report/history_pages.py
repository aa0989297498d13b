"""What `compare` found, as text and as a page."""

import math
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median

from te_conformance.report import pages
from te_conformance.report.changes import Changes, Finding, Report, Trend, counted

SHOWN = 60
SPARKLINE_WIDTH = 30
_BARS = "▁▂▃▄▅▆▇█"
# A trend is drawn over at least this relative range, so that noise stays flat.
FLAT = 0.2
# The area of a plot in which the points lie, in the units of compare.html.
LEFT, WIDTH, TOP, HEIGHT = 50, 440, 16, 90
_TITLES = {
    "accepted": "Accepted",
    "fault lost": "Fixed known issues",
    "fault gained": "New known issues",
    "not comparable": "Not comparable",
    "order": "Order",
}
_ALWAYS_SHOWN = ("Stack", "Other changes", "Regressions")


def text(changes: Changes, everything: bool) -> Iterator[str]:
    bars = {trend.text: _sparkline(trend) for trend in changes.timings}
    noticed = {finding.text for finding in changes.findings}
    steady = [t.text for t in changes.timings if t.verdict == "steady" and t.text not in noticed]
    sections = {
        "Stack": [f"{r.name}: {change}" for r in changes.reports for change in _changed(r)],
        "Steady timings": steady,
    } | {
        title: [line for finding in findings for line in _lines(finding, everything)]
        for title, findings in _sections(changes).items()
    }
    for title, lines in sections.items():
        if not lines:
            yield from [f"{title}: none"] * (title in _ALWAYS_SHOWN)
            continue
        shown = lines if everything else lines[-SHOWN:] if title == "Stack" else lines[:SHOWN]
        more = [f"and {len(lines) - len(shown)} more (--all)"] * (len(shown) < len(lines))
        yield "\n  ".join([f"{title}:", *(line + bars.get(line, "") for line in shown), *more])
    yield from filter(None, [_how_to_accept(changes)])


def write(changes: Changes, path: Path) -> None:
    reports = changes.reports
    xs = [round(LEFT + WIDTH * index / (len(reports) - 1), 1) for index in range(len(reports))]
    marks = [
        (x, report.name, ", ".join(_changed(report)))
        for x, report in zip(xs, reports, strict=True)
        if report.changed.keys() - {"seed"}
    ]
    order = ["slower", "faster", "steady", "not compared"]
    trends = sorted(changes.timings, key=lambda trend: order.index(trend.verdict))
    regressions = changes.regressions
    path.parent.mkdir(parents=True, exist_ok=True)
    pages.render(
        "compare.html",
        path,
        reports=reports,
        regressions=counted(len(regressions), "regression") if regressions else "",
        sections=dict(reversed(_sections(changes).items())),
        how_to_accept=_how_to_accept(changes),
        marks=marks,
        plots=[_plot(trend, xs) for trend in trends if any(trend.ms)],
    )


def _sections(changes: Changes) -> dict[str, list[Finding]]:
    """The most important section comes last, where a reader of a log looks first."""
    others = [f for f in changes.findings if f.kind not in _TITLES and not f.regression]
    titled = {
        title: [finding for finding in changes.findings if finding.kind == kind]
        for kind, title in _TITLES.items()
    }
    return {"Other changes": others, **titled, "Regressions": changes.regressions}


def _lines(finding: Finding, everything: bool) -> list[str]:
    return [finding.text, *(f"  {key}" for key in finding.checks if everything)]


def _changed(report: Report) -> list[str]:
    return [f"{fact} {before} -> {after}" for fact, (before, after) in report.changed.items()]


def _how_to_accept(changes: Changes) -> str | None:
    last = changes.reports[-1]
    if not changes.regressions or last.status != "passed":
        return None
    return f"If all this is intended, add --accept={last.started.isoformat()} from now on."


def _sparkline(trend: Trend) -> str:
    """The last bar is the last night alone. Each of the others may stand for several."""
    logs = [math.log(ms) for ms in trend.ms if ms]
    if len(logs) < 3:
        return ""
    bars = min(len(logs), SPARKLINE_WIDTH) - 1
    edges = [(len(logs) - 1) * index // bars for index in range(bars + 1)]
    logs = [*(median(logs[start:end]) for start, end in pairwise(edges)), logs[-1]]
    low, span = min(logs), max(max(logs) - min(logs), FLAT)
    return " " + "".join(_BARS[round((x - low) / span * (len(_BARS) - 1))] for x in logs)


def _plot(trend: Trend, xs: list[float]) -> dict[str, object]:
    times = {x: ms for x, ms in zip(xs, trend.ms, strict=True) if ms}
    low, high = min(times.values()), max(times.values())
    margin = max(0.0, FLAT * low - (high - low)) / 2
    low, high = low - margin, high + margin
    points = [(x, round(TOP + HEIGHT * (high - ms) / (high - low), 1)) for x, ms in times.items()]
    return {"trend": trend, "low": low, "high": high, "points": points}

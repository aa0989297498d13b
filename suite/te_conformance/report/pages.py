"""Writes summary.md and report.html."""

import re
from collections import Counter
from pathlib import Path

import jinja2

from te_conformance.report import memory, models, reproducers, timings
from te_conformance.report.causes import cause_of
from te_conformance.report.known_issues import EFFECTS
from te_conformance.store import files
from te_conformance.store.results import Check, Measured, Results, Setting

SHOWN_FAILURES = 50
SHOWN_MEASURES = 12


def fenced(text: str) -> str:
    """As a Markdown code block that no content can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("te_conformance.report"),
    autoescape=jinja2.select_autoescape(["html"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(fenced=fenced, aligned=timings.aligned)


def render(template: str, path: Path, **values: object) -> None:
    files.write_text(path, _TEMPLATES.get_template(template).render(values))


def write(results: Results, folder: Path) -> None:
    from te_conformance.report.plots import plots  # Matplotlib takes a second to import.

    failed = [check for check in results.checks if check.outcome == "failed"]
    values = {
        "setting": results.setting,
        "ending": results.ending,
        "counts": Counter(check.outcome for check in results.checks),
        "failures": [(check, cause_of(check, results.checks)) for check in failed[:SHOWN_FAILURES]],
        "reproducers": reproducers.written(failed, folder),
        "hidden_failures": max(0, len(failed) - SHOWN_FAILURES),
        "closest": _closest(results),
        "effects": EFFECTS,
        "timings": timings.rows(results.timings),
        "timings_explained": timings.EXPLANATION,
        "timing_lines": timings.table(results.timings),
        "layers": models.speed_rows(results.ending.layers),
        "layer_lines": timings.aligned(models.speed_rows(results.ending.layers)),
        "memory": memory.tables(results.checks),
        "memory_explained": memory.EXPLANATION,
        "findings": timings.findings(results.timings),
    }
    render("summary.md", folder / "summary.md", **values)
    render("report.html", folder / "report.html", plots=plots(results), **values)


def _closest(results: Results) -> list[tuple[Check, Measured]]:
    """For each check, the case and the tolerance that came closest to a limit."""
    tolerances = [
        (check, measure)
        for check in results.checks
        for measure in check.measures
        if check.outcome == "passed" and measure.used and measure.is_tolerance
    ]
    closest: dict[str, tuple[Check, Measured]] = {}
    for check, measure in sorted(tolerances, key=lambda pair: -(pair[1].used or 0)):
        closest.setdefault(check.name, (check, measure))
    return list(closest.values())[:SHOWN_MEASURES]


def write_unfinished(setting: Setting, running: list[str], folder: Path) -> None:
    """What stays if the run is killed. It is written before each check, too often for a sync."""
    for name, template in (("summary.md", "unfinished.md"), ("report.html", "unfinished.html")):
        page = _TEMPLATES.get_template(template)
        text = page.render(setting=setting, running=running, folder=folder)
        files.write_text(folder / name, text, sync=False)

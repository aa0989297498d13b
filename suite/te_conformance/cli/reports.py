"""`te-conformance report` and `te-conformance compare`."""

import argparse
from pathlib import Path
from typing import Any

from te_conformance.report import history_pages, pages
from te_conformance.report.nights import Night
from te_conformance.store import results


def add_to(commands: Any) -> None:
    report = commands.add_parser("report", help="write a report's pages again from results.json")
    report.add_argument("folder", type=Path)
    report.set_defaults(command=_report)

    compare = commands.add_parser("compare", help="say what changed between reports")
    add = compare.add_argument
    add("first", type=Path, metavar="OLDEST")
    add("later", type=Path, nargs="+", metavar="NEWER", help="the last one is judged")
    add("--by-time", action="store_true", help="sort the reports by when they started")
    add(
        "--accept",
        action="append",
        default=[],
        metavar="[NAME@]WHEN",
        help="accept everything, or only NAME, as it was in this report or on this date",
    )
    add("--all", action="store_true", help="list every line and every check")
    add("--json", action="store_true", help="print JSON instead of text")
    add("--html", type=Path, metavar="FILE", help="also write a page with each timing's trend")
    compare.set_defaults(command=_compare)


def _report(options: argparse.Namespace) -> int:
    pages.write(results.load(options.folder / results.FILE), options.folder)
    print(options.folder / "report.html")
    return 0


def _compare(options: argparse.Namespace) -> int:
    from te_conformance.report import history  # NumPy would slow every other command's start.

    nights = [Night.of(str(path), results.load(path)) for path in (options.first, *options.later)]
    if options.by_time:
        nights.sort(key=lambda night: night.setting.started)
    changes = history.compare(nights, options.accept)
    if options.json:
        print(changes.model_dump_json())
    else:
        print(*history_pages.text(changes, options.all), sep="\n")
    if options.html:
        history_pages.write(changes, options.html)
    return 1 if changes.regressions else 0

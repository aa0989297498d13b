"""`te-conformance report` and `te-conformance compare`."""

import argparse
from pathlib import Path
from typing import Any

from te_conformance.report import history, pages
from te_conformance.store import results

SHOWN = 60


def add_to(commands: Any) -> None:
    report = commands.add_parser("report", help="write a report's pages again from results.json")
    report.add_argument("folder", type=Path)
    report.set_defaults(command=_report)

    compare = commands.add_parser("compare", help="say what changed between reports")
    compare.add_argument("first", type=Path, metavar="OLDEST")
    compare.add_argument("later", type=Path, nargs="+", metavar="NEWER")
    compare.add_argument("--all", action="store_true", help=f"not only {SHOWN} lines a section")
    compare.set_defaults(command=_compare)


def _report(options: argparse.Namespace) -> int:
    pages.write(results.load(options.folder / results.FILE), options.folder)
    print(options.folder / "report.html")
    return 0


def _compare(options: argparse.Namespace) -> int:
    runs = {}
    for path in (options.first, *options.later):
        runs[str(path) + " (again)" * (str(path) in runs)] = results.load(path)
    changes = history.compare(runs)
    sections = {
        "Stack": changes.stack,
        "Other changes": changes.others,
        "Regressions": changes.regressions,
    }
    for title, lines in sections.items():
        shown = lines if options.all else lines[:SHOWN]
        more = [f"and {len(lines) - len(shown)} more (--all)"] * (len(shown) < len(lines))
        print(f"{title}:" if lines else f"{title}: none", *shown, *more, sep="\n  ")
    return 1 if changes.regressions else 0

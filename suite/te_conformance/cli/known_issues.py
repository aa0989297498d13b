"""`te-conformance known-issues`: what is wrong with a release of TE, and which one fixes it."""

import argparse
from difflib import get_close_matches
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from te_conformance.machine.capabilities import dotted
from te_conformance.report.known_issues import NEWEST, OLDEST, paragraph
from te_conformance.report.terminal import wrapped
from te_conformance.store.known_issues import SHIPPED, Issue, load, within


def add_to(commands: Any) -> None:
    parser = commands.add_parser("known-issues", help="list the known bugs of a release of TE")
    add = parser.add_argument
    add("--te", metavar="VERSION", help="or `all`; default: the installed TE, or else all")
    add("--known-issues", metavar="FILE", type=Path, action="append", default=[], help="a site's")
    add("--repro", metavar="ID", help="print a script that exits 1 while this bug is there")
    parser.set_defaults(command=_run)


def _run(options: argparse.Namespace) -> int:
    te = _release(_installed() if options.te is None else options.te)
    listed = [issue for path in (*options.known_issues, SHIPPED) for issue in load(path)]
    if options.repro:
        return _print_reproducer(options.repro, listed)
    issues = [issue for issue in listed if not te or within(issue.te, te)]
    for issue in issues:
        print(*wrapped(paragraph(issue, te)), "", sep="\n")
    known = f"{dotted(OLDEST)} to {dotted(NEWEST)}"
    which = f"{te}{' (installed)' * (options.te is None)}" if te else known
    lines = [f"{len(issues)} known issue(s) in TE {which}."]
    if te and not OLDEST <= (*Version(te).release, 0)[:2] <= NEWEST:
        lines.append(
            f"notice: this suite knows TE {known}. TE {te} may have other bugs, and may lack these."
        )
    print(*wrapped(lines), sep="\n")
    return 0


def _print_reproducer(name: str, listed: list[Issue]) -> int:
    from te_conformance.repro.examples import reproducer  # It needs torch.
    from te_conformance.repro.scripts import NoScript

    issues = {issue.id: issue for issue in reversed(listed) if issue.id}
    if name not in issues:
        close = "".join(f"; did you mean {other}?" for other in get_close_matches(name, issues, 1))
        raise argparse.ArgumentTypeError(f"there is no known issue {name!r}{close}")
    try:
        print(reproducer(issues[name]), end="")
    except NoScript as why:
        raise argparse.ArgumentTypeError(f"{name} has no reproducer: {why}") from None
    return 0


def _installed() -> str:
    try:
        return metadata.version("transformer_engine")
    except metadata.PackageNotFoundError:
        return "all"


def _release(text: str) -> str | None:
    try:
        return None if text == "all" else Version(text).base_version
    except InvalidVersion:
        raise argparse.ArgumentTypeError(f"{text!r} is not a version of TE, like 2.12.0") from None

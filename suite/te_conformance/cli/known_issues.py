"""`te-conformance known-issues`: which of TE's bugs a release has, and which hit a job."""

import argparse
import json
import sys
from argparse import ArgumentTypeError
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from te_conformance.known_issues import answers
from te_conformance.known_issues.answers import Answer, named
from te_conformance.known_issues.excuses import Excuses
from te_conformance.known_issues.jobs import Job
from te_conformance.known_issues.running import NoAnswer, Scripts
from te_conformance.known_issues.stacks import NEWEST, OLDEST, Stack
from te_conformance.machine.capabilities import dotted
from te_conformance.report.known_issues import line, paragraph
from te_conformance.report.terminal import wrapped
from te_conformance.store import configs
from te_conformance.store.known_issues import Issue, load, shipped

KNOWN = f"{dotted(OLDEST)} to {dotted(NEWEST)}"
_DETAIL = " " * 16
_GROUPS = {
    "fixed": "Fixed by the upgrade",
    "new": "New after the upgrade",
    "remaining": "Remaining",
    "regression": "Back after their fix",
    "present": "Shown by their scripts",
    "listed": "Listed for this TE, and not decided by a script",
    "gone": "Listed for this TE, but gone",
    None: "",
}
_NEVER_WITH = {"check": ("te", "to", "model"), "repro": ("id", "search", "check", "model", "json")}


def add_to(commands: Any) -> None:
    parser = commands.add_parser("known-issues", help="list the bugs of a TE, or of your job on it")
    add = parser.add_argument
    add("id", nargs="?", metavar="ID", help="describe this one in full")
    add("--te", metavar="VERSION", help="or `all`; default: the job's, the installed one, or all")
    add("--to", metavar="VERSION", help="say what an upgrade fixes, brings and leaves")
    add("--model", metavar="FILE", type=Path, help="only what hits or may hit this job")
    add("--accept-issue", metavar="ID", action="append", default=[], help="a hit that exits 0")
    add("--search", metavar="TEXT", help="an error message, or a part of one")
    add("--check", action="store_true", help="run the issues' scripts on the installed TE")
    add("-p", dest="imports", metavar="MODULE", action="append", default=[], help="import it first")
    add("--repro", metavar="ID", help="print a script that exits 1 while this bug is there")
    add("--known-issues", metavar="FILE", type=Path, action="append", default=[], help="a site's")
    add("--json", action="store_true")
    parser.set_defaults(command=_run)


def _run(options: argparse.Namespace) -> int:
    for name, others in _NEVER_WITH.items():
        for other in (o for o in others if getattr(options, name) and getattr(options, o)):
            raise ArgumentTypeError(f"--{name} takes no {'ID' if other == 'id' else f'--{other}'}")
    issues = [*(issue for path in options.known_issues for issue in load(path)), *shipped()]
    for name in options.accept_issue:
        named(name, issues)
    if options.repro:
        print(_script(named(options.repro, issues)), end="")
        return 0
    picked = [named(options.id, issues)] if options.id else issues
    if options.search is not None:
        if not options.search.strip():
            raise ArgumentTypeError("--search needs some text")
        picked = answers.found_by(options.search, picked)
    ask = _check if options.check else _job if options.model else _releases
    # A job is judged by every issue, whichever of them are listed.
    facts, found, lines = ask(options, issues if options.model else picked)
    status = int(any(answer.fails(options.accept_issue) for answer in found))
    headings = {issue.heading for issue in picked}
    found = [answer for answer in found if answer.issue.heading in headings]
    if options.model and options.id and not found:
        lines.insert(0, f"{options.id} does not hit this job.")
    notices = [f"notice: {text}" for text in facts.pop("notices")]
    if options.json:
        listed = {"issues": [answer.as_json() for answer in found], "notices": notices}
        header = {"format": "te-conformance known issues", "version": 1}
        print(json.dumps(header | facts | listed, indent=2))
    else:
        in_full = bool(options.id or options.search)
        print(*_listing(found, in_full), *wrapped([*lines, *notices]), sep="\n")
    return status


Reply = tuple[dict[str, Any], list[Answer], list[str]]
"""What was asked about, the issues, and the closing lines."""


def _releases(options: argparse.Namespace, issues: list[Issue]) -> Reply:
    picked = options.id or options.search  # The error may come from another machine.
    te = _release(options.te or ("all" if picked and not options.to else _installed() or "all"))
    to = _destination(options, te)
    found = answers.of_releases(issues, te, to)
    which = f"{te}{' (installed)' * (options.te is None)}" if te else KNOWN
    lines = [f"{len(found)} known issue(s) in TE {which}."]
    if to:
        lines = [f"From TE {which} to {to}: {_counts(found)}."]
    elif options.id and found:
        lines = []
    return {"te": te, "to": to, "notices": _unknown(te, to)}, found, lines


def _job(options: argparse.Namespace, issues: list[Issue]) -> Reply:
    job = Job(configs.load(options.model))
    seen = job.model.observed
    given = options.te or (seen and seen.te) or _installed()
    te = _release(given or ("all" if options.to else dotted(NEWEST)))
    if te is None:
        raise ArgumentTypeError("say with --te which release of TE the job runs on")
    to = _destination(options, te)
    stack = Stack(te, seen.torch, seen.capability, cublas=seen.cublas) if seen else Stack(te)
    found = answers.of_a_job(issues, job, stack, to)
    states = Counter(a.exposure.state for a in found if a.exposure and a.change != "fixed")
    others = len(answers.of_releases(issues, to or te, None)) - states.total()
    lines = [f"From TE {te} to {to}: {_counts(found)}."] * bool(to)
    lines.append(
        f"On TE {to or te}, {states['hits']} known issue(s) hit {job.model.name}, "
        f"{states['may hit']} may hit it, and {others} do not."
    )
    if failing := [f"--accept-issue={a.issue.id}" for a in found if a.fails(options.accept_issue)]:
        lines.append(f"To accept the risk, add {' '.join(failing)}.")
    notices = [f"{options.model} names no TE, so this is for {te}; --te gives one"] * (not given)
    notices += [f"some may hit only because {job.gap}"] if job.gap else []
    facts = {"te": te, "to": to, "model": job.model.name, "do_not_hit": others}
    return facts | {"notices": notices + _unknown(te, to)}, found, lines


def _check(options: argparse.Namespace, issues: list[Issue]) -> Reply:
    with closing(Scripts("cuda", options.imports)) as scripts:
        try:
            stack = scripts.stack()
        except NoAnswer as why:
            raise ArgumentTypeError(f"--check cannot run the scripts: {why}") from None
        print(f"Running the scripts on TE {stack.te}...", file=sys.stderr)
        found = answers.of_this_machine(Excuses(issues, stack, scripts))
    states = Counter(answer.here for answer in found)
    lines = [
        f"On TE {stack.te}, {states['present']} known issue(s) show, {states['regression']} are "
        f"back after their fix, {states['gone']} are gone, and {states['listed']} go by range."
    ]
    notices = ["this TE is simulated: its Python ran, and its kernels did not"] * stack.simulated
    facts = {"te": stack.te, "simulated": stack.simulated}
    return facts | {"notices": notices + _unknown(stack.te)}, found, lines


def _listing(found: Sequence[Answer], in_full: bool) -> Iterator[str]:
    for group, title in _GROUPS.items():
        members = [answer for answer in found if (answer.change or answer.here) == group]
        yield from [f"{title}:"] * bool(title and members)
        for answer in members:
            yield from wrapped(paragraph(answer.issue)) if in_full else [line(answer.issue)]
            yield from (_DETAIL + detail for detail in _details(answer))
            yield from [""] * in_full
        yield from [""] * bool(members and not in_full)


def _details(answer: Answer) -> Iterator[str]:
    if answer.exposure:
        yield str(answer.exposure).replace("hits", "HITS this job", not answer.exposure.depends)
        if answer.change != "fixed" and answer.issue.workaround:
            yield f"workaround: {answer.issue.workaround}"
    if answer.standing:
        yield from filter(None, [answer.standing.regression])
        yield answer.standing.said or answer.standing.undecided or "it has no script"


def _counts(found: Sequence[Answer]) -> str:
    changes = Counter(answer.change for answer in found)
    return f"{changes['fixed']} fixed, {changes['new']} new, {changes['remaining']} remaining"


def _script(issue: Issue) -> str:
    if issue.script:
        return issue.script.read_text()
    from te_conformance.repro.examples import reproducer  # It needs torch.
    from te_conformance.repro.script import NoScript

    try:
        return reproducer(issue)
    except NoScript as why:
        raise ArgumentTypeError(f"{issue.id} has no reproducer: {why}") from None


def _destination(options: argparse.Namespace, te: str | None) -> str | None:
    to = options.to and _release(options.to)
    if options.to and not (te and to):
        raise ArgumentTypeError("--to compares two releases, as in --te 2.12.0 --to 2.21.0")
    return to


def _unknown(*releases: str | None) -> list[str]:
    return [
        f"this suite knows TE {KNOWN}. TE {te} may have other bugs, and may lack these."
        for te in releases
        if te and not OLDEST <= (*Version(te).release, 0)[:2] <= NEWEST
    ]


def _installed() -> str | None:
    try:
        return metadata.version("transformer_engine")
    except metadata.PackageNotFoundError:
        return None


def _release(text: str) -> str | None:
    try:
        return None if text == "all" else Version(text).base_version
    except InvalidVersion:
        raise ArgumentTypeError(f"{text!r} is not a version of TE, like 2.12.0") from None

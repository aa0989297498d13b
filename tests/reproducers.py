"""Runs reproducers on releases of TE over the stand-in, and on a simulated card where they ask.

known [GLOB...]: each known issue's script exits 1 on the newest release that it affects, and 0 on
the oldest later one that no other known issue spoils for it.
healthy REPORT [GLOB...]: the scripts of cases that passed in that run of ci/te-on-cpu exit 0.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from te_conformance.repro.examples import case_of, reproducer, shows_in
from te_conformance.repro.scripts import NoScript, script
from te_conformance.store import results
from te_conformance.store.known_issues import SHIPPED, load, within

ROOT = Path(__file__).parents[1]
CACHE = Path(os.getenv("XDG_CACHE_HOME", Path.home() / ".cache"), "te-conformance")
RELEASES = [
    *(f"2.{minor}.0" for minor in range(1, 6)),
    "2.6.0.post1",
    *(f"2.{minor}.0" for minor in range(7, 14)),
    *("2.14.1", "2.15.0", "2.16.1", "2.17.1", "2.18.0", "2.19.0", "2.20.2", "2.21.0"),
]
ISSUES = load(SHIPPED)
# A script has these words where the stand-in alone would not do.
NEEDS_A_CARD = ("make_graphed_callables", "get_cpu_offload_context", "torch.autocast")


def run(release, scripts, folder):
    """The exit status of each script. Their text and output stay in `folder`."""
    if not (CACHE / f"te-{release}").is_dir():
        subprocess.run([ROOT / "ci/te-on-cpu", release, "--version"], check=True)
    by_card, statuses = defaultdict(list), {}
    (folder / release).mkdir(parents=True, exist_ok=True)
    for name, text in scripts.items():
        path = folder / release / f"{name[:200]}.py"
        path.write_text(text)
        card = "b200" if "recipes.MXFP8" in text or "recipes.NVFP4" in text else "h100"
        by_card[card if any(word in text for word in NEEDS_A_CARD) else ""].append((name, path))
    for card, named in by_card.items():
        env = {
            "PYTHONPATH": f"{CACHE}/te-{release}:{ROOT}/tests:{ROOT}/suite",
            "SIMULATED_CARD": card,
        }
        command = [sys.executable, "-m", "te_stand_in.scripts", *(path for _, path in named)]
        printed = subprocess.check_output(command, env=os.environ | env)
        statuses |= zip(dict(named), json.loads(printed.splitlines()[-1]), strict=True)
    return statuses


def touching(example, release):
    """The known issues that this case may meet on that release."""
    return [
        issue
        for issue in ISSUES
        if within(issue.te, release) and within(issue.capability, "9.0") and not issue.in_kernels
        if any(within(m.te, release) and shows_in(m, example) for m in issue.match)
    ]


def known(options):
    jobs, wanted = defaultdict(dict), {}
    for issue in (issue for issue in ISSUES if chosen(issue.id, options)):
        if issue.in_kernels or not within(issue.capability, "9.0"):
            print(f"{issue.id}: not run: it needs real kernels")
            continue
        try:
            text = reproducer(issue)
        except NoScript as why:
            print(f"{issue.id}: no script: {why}")
            continue
        last = [release for release in RELEASES if issue in touching(issue.example, release)][-1]
        later = [r for r in RELEASES[RELEASES.index(last) :] if not within(issue.te, r)]
        clean = [release for release in later if not touching(issue.example, release)]
        for release, status in zip([last, *(clean or later)], (1, 0), strict=False):
            jobs[release][issue.id], wanted[release, issue.id] = text, status
    return wrong(jobs, wanted, options.out)


def healthy(options):
    report, by_check, scripts = results.load(options.report), defaultdict(list), {}
    for check in report.checks:
        if check.outcome == "passed" and chosen(check.key, options):
            by_check[check.name].append(
                check.parameters if check.name == "test_grid" else check.key
            )
    for names in by_check.values():
        for name in random.Random(0).sample(names, min(len(names), options.most)):
            with suppress(NoScript):
                scripts[name] = script(case_of(name), [name])
    release = report.setting.stack["TE"]
    return wrong({release: scripts}, {(release, name): 0 for name in scripts}, options.out)


def chosen(name, options):
    return any(fnmatchcase(name, glob) for glob in options.globs or ["*"])


def wrong(jobs, wanted, folder):
    count = 0
    for release, scripts in jobs.items():
        for name, status in run(release, scripts, folder).items():
            lines = (folder / release / f"{name[:200]}.log").read_text().strip().splitlines()
            right = status == wanted[release, name]
            count += not right
            if status or not right:
                word = "ok" if right else "WRONG"
                print(f"{word}: {name} on {release} exits {status}: {lines[-1][:150]}")
    print(f"{len(wanted) - count} of {len(wanted)} runs ended as they should; see {folder}")
    return count or not wanted


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path(tempfile.gettempdir(), "repros"))
    commands = parser.add_subparsers(required=True)
    for function in (known, healthy):
        command = commands.add_parser(function.__name__)
        command.set_defaults(command=function)
        if function is healthy:
            command.add_argument("report", type=Path)
            command.add_argument("--most", type=int, default=8, help="cases of each check")
        command.add_argument("globs", nargs="*")
    options = parser.parse_args()
    sys.exit(bool(options.command(options)))

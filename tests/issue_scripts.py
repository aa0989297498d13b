"""Runs the known issues' scripts on simulated TE.

Each must show its bug at both ends of its range, and not just outside it or with --workaround. It
runs under `capture`, so that it is also a job which its own issue must be said to hit.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from releases import RELEASES, ROOT, folder_of
from te_conformance import processes
from te_conformance.capture.logs import Logs
from te_conformance.capture.watching import STARTUP
from te_conformance.known_issues.jobs import Job
from te_conformance.known_issues.stacks import Stack
from te_conformance.store.known_issues import shipped, within

ISSUES = {issue.id: issue for issue in shipped()}
# A script that does not do as it should on one card is tried on the next that has its bug.
CARDS = [
    ("h100", "9.0", "13.1"),
    ("b200", "10.0", "13.1"),
    ("b200", "10.0", "13.6"),
    ("rtx5090", "12.0", "13.1"),
]


class Trial(NamedTuple):
    id: str
    release: str
    workaround: bool = False

    @property
    def should_show(self):
        return within(ISSUES[self.id].te, self.release) and not self.workaround

    def __str__(self):
        return f"{self.id} on {self.release}{' with its workaround' * self.workaround}"


class Ending(NamedTuple):
    verdict: str
    said: str
    job: str
    """What its capture says of its own issue."""


def trials(issue, everywhere):
    inside = [i for i, release in enumerate(RELEASES) if within(issue.te, release)]
    ends = {inside[0], inside[-1]}
    outside = {i + step for i in inside for step in (-1, 1)} & {*range(len(RELEASES))} - {*inside}
    plain = outside.union(inside if everywhere else ends)
    return [
        Trial(issue.id, RELEASES[i], w) for w, some in ((False, plain), (True, ends)) for i in some
    ]


def run(card, cublas, chosen):
    def on(release):
        own = [trial for trial in chosen if trial.release == release]
        with tempfile.TemporaryDirectory() as scratch:
            folders = [tempfile.mkdtemp(dir=scratch) for _ in own]
            jobs = [
                [str(ISSUES[trial.id].script), ["--workaround"] * trial.workaround, folder]
                for trial, folder in zip(own, folders, strict=True)
            ]
            environment = processes.gloo_on_this_host() | {
                "PYTHONPATH": f"{STARTUP}:{folder_of(release)}:{ROOT}/tests:{ROOT}/suite",
                "SIMULATED_CARD": card,
                "SIMULATED_CUBLAS": cublas,
                "TE_CONFORMANCE_CAPTURE": json.dumps({"folder": scratch, "steps": 9}),
                "TMPDIR": scratch,
            }
            command = [
                sys.executable,
                "-Wignore",
                "-mte_stand_in.captured_scripts",
                json.dumps(jobs),
            ]
            done = subprocess.run(command, env=os.environ | environment, capture_output=True)
            assert done.returncode == 0, done.stderr.decode()
            return {t: ending(t, Path(folder)) for t, folder in zip(own, folders, strict=True)}

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        parts = pool.map(on, {trial.release for trial in chosen})
        return {trial: end for part in parts for trial, end in part.items()}


def ending(trial, folder):
    file, logs = folder / "verdict", Logs(folder, "job")
    verdict, _, said = (file.read_text() if file.exists() else "killed").partition(" ")
    logs.read_on()
    if (model := logs.model()) is None:
        return Ending(verdict, said, "not captured")
    seen, subjects = model.observed, [job.uses[0] for job in ISSUES[trial.id].job]
    if not seen.whole:
        return Ending(verdict, said, f"missed {model.not_covered[0]}")
    if not any(use.is_a(subject) for use in Job(model).uses for subject in subjects):
        return Ending(verdict, said, "not captured")  # It only builds the module.
    stack = Stack(trial.release, seen.torch, seen.capability, cublas=seen.cublas)
    exposure = Job(model).exposure(ISSUES[trial.id], stack)
    return Ending(verdict, said, exposure.state if exposure else "does not hit")


def is_right(trial, endings):
    verdicts = {end.verdict for end in endings}
    return "BUG" in verdicts if trial.should_show else "0" in verdicts and "BUG" not in verdicts


def problems(endings):
    for trial, ends in endings.items():
        if not is_right(trial, ends):
            yield f"{trial}: " + "; ".join(f"{end.verdict}: {end.said[:200]}" for end in ends)
        for end in ends:
            overlooked = end.verdict == "BUG" and end.job == "does not hit"
            if (overlooked and trial.should_show) or end.job.startswith("missed"):
                yield f"{trial}, as a job: {end.job}"


def misplaced(issue):
    """Only TE's Python is at hand."""
    file, _, name = issue.source.partition(": ")
    for release in (r for r in RELEASES if file.endswith(".py") and within(issue.te, r)):
        top = folder_of(release) / "transformer_engine"
        path = top / file if file.startswith("common/") else top / "pytorch" / file
        if path.exists() and all(re.search(rf"\b{n}\b", path.read_text()) for n in name.split(".")):
            return False
    return file.endswith(".py")


def main():
    parser = argparse.ArgumentParser(prog="ci/known-issues", description=__doc__)
    parser.add_argument("globs", nargs="*", metavar="ID", help="patterns; default: all")
    parser.add_argument("--everywhere", action="store_true", help="on every release of the range")
    parser.add_argument("--no-card", action="store_true", help="first as ci/te-on-cpu runs them")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    named = [i for id, i in ISSUES.items() if any(fnmatchcase(id, g) for g in options.globs or "*")]
    left = [i for i in named if not (i.only_on_gpu or (i.fatal and i.capability))]
    print(f"{len(named) - len(left)} of {len(named)} scripts need real kernels, and are not run")
    endings = {t: [] for issue in left for t in trials(issue, options.everywhere)}
    for card, capability, cublas in [("", "9.0", "13.1")] * options.no_card + CARDS:
        unsettled = {trial.id for trial, ends in endings.items() if not is_right(trial, ends)}
        fitting = {id for id in unsettled if within(ISSUES[id].capability, capability)}
        for trial, end in run(card, cublas, [t for t in endings if t.id in fitting]).items():
            endings[trial].append(end)
            if options.verbose:
                print(f"{trial}, {card or 'no card'}: {end.verdict}; {end.job}; {end.said[:100]}")
    found = [*problems(endings), *(f"{i.id}: no {i.source}" for i in named if misplaced(i))]
    print(*found, f"{len(endings)} runs of {len(left)} scripts, {len(found)} problem(s)", sep="\n")
    return bool(found or not endings)


if __name__ == "__main__":
    sys.exit(main())

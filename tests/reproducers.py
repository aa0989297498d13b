"""The reproducers of the cases that passed in a run of ci/te-on-cpu must exit 0 on its release."""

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

from releases import ROOT, folder_of
from te_conformance.repro.examples import case_of
from te_conformance.repro.scripts import NoScript, script
from te_conformance.store import results

# A script has these words where the stand-in alone would not do.
NEEDS_A_CARD = ("make_graphed_callables", "get_cpu_offload_context", "torch.autocast")


def run(release, scripts, folder):
    """The exit status of each script. Their text and output stay in `folder`."""
    by_card, statuses = defaultdict(list), {}
    (folder / release).mkdir(parents=True, exist_ok=True)
    for name, text in scripts.items():
        path = folder / release / f"{name[:200]}.py"
        path.write_text(text)
        card = "b200" if "recipes.MXFP8" in text or "recipes.NVFP4" in text else "h100"
        by_card[card if any(word in text for word in NEEDS_A_CARD) else ""].append((name, path))
    for card, named in by_card.items():
        env = {
            "PYTHONPATH": f"{folder_of(release)}:{ROOT}/tests:{ROOT}/suite",
            "SIMULATED_CARD": card,
        }
        command = [sys.executable, "-m", "te_stand_in.scripts", *(path for _, path in named)]
        printed = subprocess.check_output(command, env=os.environ | env)
        statuses |= zip(dict(named), json.loads(printed.splitlines()[-1]), strict=True)
    return statuses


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
    statuses = run(release := report.setting.stack["TE"], scripts, options.out)
    wrong = [name for name, status in statuses.items() if status != 0]
    for name in wrong:
        lines = (options.out / release / f"{name[:200]}.log").read_text().strip().splitlines()
        print(f"WRONG: {name} exits {statuses[name]}: {lines[-1][:150]}")
    print(f"{len(statuses) - len(wrong)} of {len(statuses)} exit 0; see {options.out}")
    return wrong or not statuses


def chosen(name, options):
    return any(fnmatchcase(name, glob) for glob in options.globs or ["*"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="ci/repros", description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("globs", nargs="*")
    parser.add_argument("--most", type=int, default=8, help="cases of each check")
    parser.add_argument("--out", type=Path, default=Path(tempfile.gettempdir(), "repros"))
    sys.exit(bool(healthy(parser.parse_args())))

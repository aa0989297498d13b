"""`te-conformance audit`: plans the precision of each layer of a user's model, and verifies it."""

import argparse
import math
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any, get_args

from te_conformance.export import TRAINERS
from te_conformance.report.timings import aligned
from te_conformance.spec import FP8_BY_RECIPE
from te_conformance.store.files import BadFile
from te_conformance.store.plans import Budget, Quantity

_FOR = "plan only what this trainer can express; may be repeated"


def add_to(commands: Any) -> None:
    parser = commands.add_parser("audit", help="choose a precision for each layer of your model")
    add, usual = parser.add_argument, Budget()
    add("function", help="package.module:function or file.py:function")
    add("--budget", type=_share, default=usual.limit, help="the error allowed; default: 1%%")
    add("--on", choices=get_args(Quantity), default=usual.on, help="what the budget is on")
    add("--target", choices=["te", "torch"], help="default: te wherever it is installed")
    add("--scaling", choices=FP8_BY_RECIPE, default="current", help="the FP8 recipe")
    add("--for", dest="trainers", choices=TRAINERS, action="append", default=[], help=_FOR)
    add("--batches", type=_count, default=16, help="most to use, half are held out; default: 16")
    add("--report", metavar="DIR", type=Path, help="write the plan, plots and a page there")
    parser.set_defaults(command=_run)


def _share(text: str) -> float:
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not 0 < value < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not between 0 and 1, like 0.01 or 1%")
    return value


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer of at least 2")
    return int(text)


def _run(options: argparse.Namespace) -> int:
    from te_conformance.audit import AuditError

    if options.report:
        _prepare(options.report)
    try:
        return _audit(options)
    except AuditError as error:
        print(f"te-conformance: {error}", file=sys.stderr)
    except Exception:  # Probably the user's code. Exit with 2, since 1 means "over budget".
        traceback.print_exc()
        print(f"te-conformance: auditing {options.function} raised the above", file=sys.stderr)
    return 2


def _prepare(folder: Path) -> None:
    """Fails now rather than after minutes of work."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BadFile(folder, f"the report cannot go there: {error.strerror}") from error


def _audit(options: argparse.Namespace) -> int:
    from te_conformance.audit import AuditError, layers, libraries, loading, table
    from te_conformance.audit.planning import Planner
    from te_conformance.audit.trials import Trials
    from te_conformance.audit.verifying import judge

    start = time.monotonic()

    def progress(text: str) -> None:
        print(f"[{time.monotonic() - start:4.0f} s] {text}", file=sys.stderr, flush=True)

    progress(f"calling {options.function}")
    model, batches, loss = loading.load(options.function, options.batches)
    if len(batches) < 2:
        gave = "one batch" if batches else "no batches"
        raise AuditError(f"{options.function} gave {gave}; it takes one to plan and one to verify")
    where = {
        libraries.describe(libraries.choose(x.library or options.target, x.device), x.device)
        for x in layers.find(model).values()
    }
    progress(f"running {len(batches)} batches with FP32 layers")
    budget, half = Budget(on=options.on, limit=options.budget), len(batches) // 2
    known = Trials(model, batches[:half], loss, budget)
    held_out = Trials(model, batches[half:], loss, budget, first=half + 1)
    planner = Planner(known, options.target, options.scaling, options.trainers, progress)
    survey = planner.survey(budget.limit)
    progress("verifying the plan and the rules of thumb on the held-out batches")
    judged = judge(survey, held_out, options.target)
    _, verification = judged["the plan"]
    verdict = table.verdict(verification, " and ".join(sorted(where)))
    tables = {
        "layers": table.layers(survey, known.census),
        "others": table.others(known.census),
        "candidates": table.candidates(judged),
    }
    for rows in tables.values():
        if rows[1:]:
            print(*aligned(rows), "", sep="\n")
    print(*verdict, sep="\n")
    if options.report:
        from te_conformance.audit import page

        page.write(options.report, options.function, survey, tables, verdict, verification.passed)
        progress(f"wrote {options.report / 'index.html'}")
    return 0 if verification.passed else 1

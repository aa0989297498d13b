"""`te-conformance nights`: keeps a nightly job's reports, and builds its baseline from them."""

import argparse
from pathlib import Path
from typing import Any

from te_conformance.store import results
from te_conformance.store.files import BadFile
from te_conformance.timing.nights import Nights


def add_to(commands: Any) -> None:
    parser = commands.add_parser("nights", help="in CI: keep nights, and say where the baseline is")
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="holds history/ and baselines/")
    add("report", type=Path, metavar="REPORT", help="this run's, which names the model of GPU")
    add("--add", action="store_true", help="keep this report as a night")
    add("--require", choices=["baseline"], help="fail if the baseline is lost, and start no other")
    parser.set_defaults(command=_run)


def _run(options: argparse.Namespace) -> int:
    model, required = results.load(options.report).setting.model, bool(options.require)
    if not model or Path(model).name != model:
        raise BadFile(options.report, f"{model!r} is not the name of a model")
    nights = Nights(options.folder, model)
    if options.add:
        nights.add(options.report, may_start_a_baseline=not required)
    print(nights.standing(required))
    return int(required and not nights.baseline.exists())

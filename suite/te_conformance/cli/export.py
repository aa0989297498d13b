"""`te-conformance export`: writes a plan in the form that a trainer reads."""

import argparse
import sys
from pathlib import Path
from typing import Any

from te_conformance import export
from te_conformance.export.errors import Inexpressible
from te_conformance.option_values import count
from te_conformance.store import files
from te_conformance.store.files import BadFile
from te_conformance.store.plans import Plan


def add_to(commands: Any) -> None:
    parser = commands.add_parser("export", help="write an audit's plan for Megatron or torchao")
    parser.add_argument("plan", type=Path, help="the plan.json of an audit")
    parser.add_argument("--to", choices=export.TRAINERS, required=True)
    parser.add_argument("--pp", type=count, metavar="N", help="Megatron's pipeline size")
    parser.add_argument("--vpp", type=count, metavar="N", help="its virtual stages on each rank")
    parser.add_argument("--out", metavar="FILE", type=Path, help="default: standard output")
    parser.set_defaults(command=_run)


def _run(options: argparse.Namespace) -> int:
    if options.vpp and not options.pp:
        raise argparse.ArgumentTypeError("--vpp needs --pp")
    stages = options.pp and options.pp * (options.vpp or 1)
    try:
        text = export.text(Plan.load(options.plan), options.to, stages)
    except Inexpressible as error:
        raise BadFile(options.plan, error) from error
    out: Path | None = options.out
    if out is None:
        sys.stdout.write(text)
    elif out.is_file() and out.stat().st_size and export.HEADER.encode() not in out.read_bytes():
        raise BadFile(out, "it is not an earlier export, so it was left as it is")
    else:
        files.write_text(out, text)
    return 0

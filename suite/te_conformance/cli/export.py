"""`te-conformance export`: writes a plan in the form that a trainer reads."""

import argparse
import sys
from pathlib import Path
from typing import Any

from te_conformance import export
from te_conformance.store.files import BadFile
from te_conformance.store.plans import Plan


def add_to(commands: Any) -> None:
    parser = commands.add_parser("export", help="write an audit's plan for Megatron or torchao")
    parser.add_argument("plan", type=Path, help="the plan.json of an audit")
    parser.add_argument("--to", choices=export.TRAINERS, required=True)
    parser.add_argument("--out", metavar="FILE", type=Path, help="default: standard output")
    parser.set_defaults(command=_run)


def _run(options: argparse.Namespace) -> int:
    try:
        text = export.text(Plan.load(options.plan), options.to)
    except export.Inexpressible as error:
        raise BadFile(options.plan, error) from error
    out: Path | None = options.out
    if out is None:
        sys.stdout.write(text)
    elif out.is_file() and out.stat().st_size and export.HEADER.encode() not in out.read_bytes():
        raise BadFile(out, "it is not an earlier export, so it was left as it is")
    else:
        out.write_text(text, encoding="utf-8")
    return 0

"""`te-conformance coverage`: which parts of the installed TE the suite checks."""

import argparse
import json
import sys
from dataclasses import asdict
from typing import Any

from te_conformance.report import ledger
from te_conformance.report.terminal import wrapped


def add_to(commands: Any) -> None:
    parser = commands.add_parser("coverage", help="say which parts of the installed TE are checked")
    parser.add_argument("--json", action="store_true", help="every name, argument and switch")
    parser.set_defaults(command=_run)


def _run(options: argparse.Namespace) -> int:
    try:
        from te_conformance.targets.te import surface

        names, te = surface.entries(), surface.version()
    except Exception as error:  # A broken install raises many exception types.
        print(
            f"te-conformance: coverage reads the installed TE, which does not import "
            f"({type(error).__name__}: {error}); see `te-conformance doctor`",
            file=sys.stderr,
        )
        return 2
    found = ledger.draw_up(te, names)
    if options.json:
        head = {"version": 1, "simulated": True, "arguments": found.arguments}
        print(json.dumps(head | asdict(found), indent=2))
    else:
        print(*("\n".join(wrapped([line])) for line in ledger.summary(found)), sep="\n")
    return 0

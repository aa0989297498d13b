"""The `te-conformance` command. It loads without torch."""

import argparse
import sys
from collections.abc import Sequence

from te_conformance import __version__
from te_conformance.cli import (
    audit,
    baselines,
    coverage,
    doctor,
    export,
    known_issues,
    models,
    nights,
    nodes,
    reports,
    run,
)
from te_conformance.store.files import BadFile


def main(argv: Sequence[str] | None = None) -> int:
    args = list(sys.argv[1:] if argv is None else argv)
    try:
        # All arguments after `run` go to pytest, including `--help`.
        return run.run(args[1:]) if args[:1] == ["run"] else _other_command(args)
    except (BadFile, OSError, argparse.ArgumentTypeError) as error:
        print(f"te-conformance: {error}", file=sys.stderr)
        return 2


def _other_command(args: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="te-conformance")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("run", help="run the checks; takes pytest's arguments")
    for part in (
        doctor,
        models,
        known_issues,
        coverage,
        reports,
        baselines,
        nights,
        nodes,
        audit,
        export,
    ):
        part.add_to(commands)
    options, rest = parser.parse_known_args(args)
    if rest and "pytest_args" not in options:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.pytest_args = rest
    return options.command(options)

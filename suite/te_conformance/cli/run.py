"""`te-conformance run`: pytest on the packaged checks, whatever folder it is called in."""

import os
import re
from itertools import pairwise
from pathlib import Path

import pytest

from te_conformance.paths import CHECKS, PACKAGE, RUN_INI
from te_conformance.store import report_folder

TAKE_A_VALUE = {"--checks", "--report", "--baselines", "--model", "--record", "--replay", "-k"}


def run(args: list[str]) -> int:
    os.environ.setdefault("TE_CONFORMANCE_COMMAND", "te-conformance run")
    report_folder.discard_named_in(args)
    args = [
        arg if before in TAKE_A_VALUE else _packaged(arg) for before, arg in pairwise(["", *args])
    ]
    return int(pytest.main([*isolation(), *args]))


def isolation() -> list[str]:
    """Keeps the working folder's pytest configuration and conftest out."""
    writable = os.access(".", os.W_OK)
    return [
        f"--config-file={RUN_INI}",
        f"--rootdir={PACKAGE}",
        "--noconftest",
        *("-p", "te_conformance.plugin"),
        *(
            ("-o", f"cache_dir={Path('.pytest_cache', 'te-conformance').resolve()}")
            if writable
            else ("-p", "no:cacheprovider")
        ),
    ]


def _packaged(arg: str) -> str:
    """Finds a check by its path in a checkout or its printed id, if no such path exists here."""
    named = re.fullmatch(r"(?:suite/te_conformance/)?checks/?(|test_\w+\.py(?:::.*)?)", arg)
    return f"{CHECKS}/{named[1]}" if named and not Path(arg.partition("::")[0]).exists() else arg

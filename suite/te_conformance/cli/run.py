"""`te-conformance run`: pytest on the packaged checks, whatever folder it is called in."""

import os
import re
from pathlib import Path

import pytest

from te_conformance.paths import CHECKS, PACKAGE


def run(args: list[str]) -> int:
    os.environ.setdefault("TE_CONFORMANCE_COMMAND", "te-conformance run")
    return int(pytest.main([*isolation(), *map(_packaged, args)]))


def isolation() -> list[str]:
    """Keeps the working folder's pytest configuration and conftest out."""
    writable = os.access(".", os.W_OK)
    return [
        f"--config-file={PACKAGE / 'run.ini'}",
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
    """Finds a check by its path in a checkout, or by the id that a run printed."""
    named = re.fullmatch(r"(?:suite/te_conformance/)?checks/?(|test_\w+\.py(?:::.*)?)", arg)
    return f"{CHECKS}/{named[1]}" if named else arg

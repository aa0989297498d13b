"""A report folder belongs to one run at a time, and never keeps an earlier run's result."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

FILES = ("results.json", "summary.md", "report.html")
_RUNS_NOTHING = ("-h", "--help", "--version", "--co", "--collect-only", "--markers", "--fixtures")


def claim(folder: Path) -> BaseFileLock:
    """Locks the folder and removes its report. The lock ends with this process at the latest."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", mode=0o666)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise OSError(f"another run is writing to {folder}; give each run its own") from None
    for name in FILES:
        (folder / name).unlink(missing_ok=True)
    return lock


def discard(folder: Path) -> None:
    """Leaves a folder alone that is missing, read-only or in use."""
    if folder.is_dir():
        with suppress(OSError):
            claim(folder).release()


def discard_named_in(args: Sequence[str]) -> None:
    """Runs before pytest parses `args`, since it may refuse them."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--report", type=Path, nargs="?")
    folder = parser.parse_known_args(args)[0].report
    if folder and not set(args) & set(_RUNS_NOTHING):
        discard(folder)

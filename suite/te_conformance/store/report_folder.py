"""Locks a report folder for one run, and removes stale reports from it."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

FILES = ("results.json", "summary.md", "report.html")
REPRODUCERS = "repro"
_RUNS_NOTHING = ("-h", "--help", "--version", "--co", "--collect-only", "--markers", "--fixtures")


def claim(folder: Path) -> BaseFileLock:
    """Locks the folder and removes its report. The lock is released when the process exits."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", mode=0o666)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise OSError(f"another run is writing to {folder}; give each run its own") from None
    for name in FILES:
        (folder / name).unlink(missing_ok=True)
    for file in folder.glob(f"{REPRODUCERS}/*_{'[0-9a-f]' * 8}.p[yt]"):  # A renamed copy stays.
        file.unlink()
    return lock


def discard(folder: Path) -> None:
    """Removes the folder's report, unless the folder is missing, read-only or in use."""
    if folder.is_dir():
        with suppress(OSError):
            claim(folder).release()


def discard_named_in(args: Sequence[str]) -> None:
    """Removes the `--report` folder's old report before pytest can reject `args` and exit."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--report", type=Path, nargs="?")
    folder = parser.parse_known_args(args)[0].report
    if folder and not set(args) & set(_RUNS_NOTHING):
        discard(folder)

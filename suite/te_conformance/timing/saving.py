"""When a run's timings may become a baseline. Each function returns why not, or None."""

import os
from collections.abc import Sequence
from pathlib import Path

from te_conformance.store import baselines
from te_conformance.store.files import BadFile
from te_conformance.store.timings import TimingResult


def why_unwritable(destination: Path) -> str | None:
    """Raises BadFile if a file is there that could not be added to."""
    if destination.exists():
        baselines.load(destination)
    folder = next(parent for parent in destination.parents if parent.exists())
    writable = folder.is_dir() and os.access(folder, os.W_OK)
    return None if writable else f"{folder} is not a writable folder"


def why_unfit(results: Sequence[TimingResult], run_passed: bool) -> str | None:
    if not results:
        return "nothing was timed"
    if not run_passed:
        return "the run did not pass"
    return next((f"{r.disturbance} during {r.key}" for r in results if r.disturbance), None)


def save(
    destination: Path, device: str, results: Sequence[TimingResult], note: str | None, extend: bool
) -> str | None:
    entries = {result.key: result.entry.model_copy(update={"note": note}) for result in results}
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        baselines.save(destination, device, entries, extend)
    except (BadFile, OSError) as error:
        return str(error)
    return None

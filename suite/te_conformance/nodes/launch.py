"""Runs the suite on several GPUs at once, one process each."""

import os
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from te_conformance import processes
from te_conformance.nodes import summaries
from te_conformance.nodes.findings import CORRUPTION
from te_conformance.store import files, report_folder, results
from te_conformance.store.files import BadFile

LOG, KEPT = "output.log", "wrong"


def run_on_each(
    folders: Mapping[str | None, Path], args: Sequence[str], until: float | None = None
) -> dict[str | None, int | None]:
    """`folders` is keyed by GPU UUID (None: the CPU). A status of None means a timeout."""
    with ending() as children:
        for uuid, folder in folders.items():
            children.append(_start(uuid, folder, args, len(folders)))
        processes.wait(children, until)
        statuses = {uuid: child.poll() for uuid, child in zip(folders, children, strict=True)}
    for folder in folders.values():
        _keep_if_corrupt(folder)
    return statuses


@contextmanager
def ending() -> Iterator[list[processes.Child]]:
    """Kills the children that are put in the list, also when a scheduler ends this process."""
    children: list[processes.Child] = []
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        yield children
    finally:
        processes.kill(children)
        signal.signal(signal.SIGTERM, previous)


def _keep_if_corrupt(folder: Path) -> None:
    """The next run replaces the report, perhaps before `fleet` has seen it."""
    with suppress(BadFile, OSError):
        run = summaries.read(folder)
        if run.wrong or any(code in CORRUPTION for code, _ in run.defects):
            (folder / KEPT).mkdir(exist_ok=True)
            with files.replacing(folder / KEPT / results.FILE) as copy:
                copy.write((folder / results.FILE).read_bytes())


def _start(uuid: str | None, folder: Path, args: Sequence[str], count: int) -> processes.Child:
    report_folder.claim(folder).release()  # Take the lock before overwriting the log.
    threads = os.getenv("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // count)))
    environment = {"OMP_NUM_THREADS": threads, processes.NEIGHBOURS: str(count - 1)}
    if uuid:
        environment["CUDA_VISIBLE_DEVICES"] = uuid
    command = [sys.executable, "-m", "te_conformance", "run", *args, f"--report={folder}"]
    with (folder / LOG).open("wb") as log:
        return processes.start([*command, "--require=gpu" if uuid else "--cpu"], log, environment)


def last_words(folder: Path) -> str:
    """The first error line in a run's log, or else its last line."""
    lines = (folder / LOG).read_text(errors="replace").strip().splitlines() or ["no output"]
    return next((line for line in lines if line.startswith("ERROR")), lines[-1].strip("= "))

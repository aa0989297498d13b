"""Runs the suite on several GPUs at once, one process each."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from te_conformance import processes
from te_conformance.store import report_folder

LOG = "output.log"
NEIGHBOURS = "TE_CONFORMANCE_NEIGHBOURS"


def run_on_each(
    folders: Mapping[str | None, Path], args: Sequence[str], until: float | None = None
) -> dict[str | None, int | None]:
    """`folders` is keyed by GPU UUID (None: the CPU). A status of None means a timeout."""
    children: dict[str | None, processes.Child] = {}
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        for uuid, folder in folders.items():
            children[uuid] = _start(uuid, folder, args, len(folders))
        processes.wait(children.values(), until)
        return {uuid: child.poll() for uuid, child in children.items()}
    finally:
        processes.kill(children.values())
        signal.signal(signal.SIGTERM, previous)


def _start(uuid: str | None, folder: Path, args: Sequence[str], count: int) -> processes.Child:
    report_folder.claim(folder).release()  # Take the lock before overwriting the log.
    threads = os.getenv("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // count)))
    environment = {"OMP_NUM_THREADS": threads, NEIGHBOURS: str(count - 1)}
    if uuid:
        environment["CUDA_VISIBLE_DEVICES"] = uuid
    command = [sys.executable, "-m", "te_conformance", "run", *args, f"--report={folder}"]
    with (folder / LOG).open("wb") as log:
        return processes.start([*command, "--require=gpu" if uuid else "--cpu"], log, environment)


def last_words(folder: Path) -> str:
    """The first error line in a run's log, or else its last line."""
    lines = (folder / LOG).read_text(errors="replace").strip().splitlines() or ["no output"]
    return next((line for line in lines if line.startswith("ERROR")), lines[-1].strip("= "))

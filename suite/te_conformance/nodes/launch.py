"""Runs the suite on several GPUs at once, one process each."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

LOG = "output.log"
NEIGHBOURS = "TE_CONFORMANCE_NEIGHBOURS"


def run_on_each(
    folders: Mapping[str | None, Path], args: Sequence[str], until: float | None = None
) -> dict[str | None, int | None]:
    """`folders` are by UUID, None being the CPU. A status is None if that run was out of time."""
    processes: dict[str | None, subprocess.Popen[bytes]] = {}
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        for uuid, folder in folders.items():
            processes[uuid] = _start(uuid, folder, args, len(folders))
        for process in processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(None if until is None else max(0, until - time.monotonic()))
        return {uuid: process.poll() for uuid, process in processes.items()}
    finally:
        for process in processes.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        patience = time.monotonic() + 1  # A process stuck in the driver cannot be killed.
        for process in processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, patience - time.monotonic()))
        signal.signal(signal.SIGTERM, previous)


def _start(
    uuid: str | None, folder: Path, args: Sequence[str], count: int
) -> subprocess.Popen[bytes]:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").unlink(missing_ok=True)  # It must not pass for this run's.
    cores = len(os.sched_getaffinity(0))
    environment = {"OMP_NUM_THREADS": str(max(1, cores // count)), **os.environ}
    environment[NEIGHBOURS] = str(count - 1)
    if uuid:
        environment["CUDA_VISIBLE_DEVICES"] = uuid
    command = [sys.executable, "-m", "te_conformance", "run", *args, f"--report={folder}"]
    with (folder / LOG).open("wb") as log:
        return subprocess.Popen(
            [*command, "--require=gpu" if uuid else "--cpu"],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def last_words(folder: Path) -> str:
    """Why a run left no results."""
    lines = (folder / LOG).read_text(errors="replace").strip().splitlines() or ["no output"]
    return next((line for line in lines if line.startswith("ERROR")), lines[-1].strip("= "))

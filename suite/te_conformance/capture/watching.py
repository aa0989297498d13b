"""Runs a job with the recorder in each of its Pythons, and keeps the model file up to date."""

import json
import os
import signal
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from te_conformance.capture.logs import Logs
from te_conformance.store import files
from te_conformance.store.models import Model

STARTUP = Path(__file__).with_name("startup")
SECONDS_BETWEEN_LOOKS = 0.5
PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def watch(command: Sequence[str], out: Path, steps: int) -> tuple[int, Model | None]:
    """The job's exit code as a shell gives it, and its model if it called TE."""
    # Beside the file, where the ranks of other nodes are likely to reach it too.
    with tempfile.TemporaryDirectory(
        prefix=f".{out.name}.", dir=out.resolve().parent, ignore_cleanup_errors=True
    ) as folder:
        job = _start(command, json.dumps({"folder": folder, "steps": steps}))
        logs, model, ended, status = Logs(Path(folder), out.stem), None, 0, 0
        while not ended:
            time.sleep(SECONDS_BETWEEN_LOOKS)
            ended, status = os.waitpid(job, os.WNOHANG)
            try:
                if logs.read_on() and (model := logs.model()):
                    files.write(out, model)
            except (OSError, ValueError):
                if not ended:  # The job is worth more than its capture.
                    os.waitpid(job, 0)
                raise
    code = os.waitstatus_to_exitcode(status)
    return (128 - code if code < 0 else code), model


def _start(command: Sequence[str], setting: str) -> int:
    """Unlike the suite's own children, it keeps this terminal and process group."""
    path = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "TE_CONFORMANCE_CAPTURE": setting}
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    job = os.posix_spawnp(command[0], list(command), environment, setsigdef=ignored_by_python)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to the job too.

    def pass_on(number: int, _: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(job, number)

    for number in PASSED_ON:
        signal.signal(number, pass_on)
    return job

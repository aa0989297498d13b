"""Starts, limits and ends child processes. Killing one kills its whole process group."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import IO, NamedTuple

NEIGHBOURS = "TE_CONFORMANCE_NEIGHBOURS"
"""The variable that tells a run how many others share its host."""
Child = subprocess.Popen[bytes]

# A process that is stuck in the driver cannot be killed, so do not wait for it.
SECONDS_TO_DIE = 1.0


class Finished(NamedTuple):
    status: int | None
    """None if it timed out."""
    output: str


def start(
    command: Sequence[str],
    output: IO[bytes],
    environment: Mapping[str, str] | None = None,
    pass_fds: Sequence[int] = (),
) -> Child:
    """`environment` is added to this process's own."""
    return subprocess.Popen(
        command,
        env={**os.environ, **(environment or {})},
        pass_fds=pass_fds,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )


def wait(children: Collection[Child], until: float | None) -> None:
    """`until` is a `time.monotonic()`, or None for no limit."""
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.wait(None if until is None else max(0, until - time.monotonic()))


def kill(children: Collection[Child]) -> None:
    for child in children:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    wait(children, time.monotonic() + SECONDS_TO_DIE)


def run(
    command: Sequence[str], timeout: float, environment: Mapping[str, str] | None = None
) -> Finished:
    with tempfile.TemporaryFile() as output:
        child = start(command, output, environment)
        try:
            wait([child], time.monotonic() + timeout)
            return Finished(child.poll(), written_to(output))
        finally:
            kill([child])


def written_to(output: IO[bytes]) -> str:
    """Leaves the file offset alone, since a running child shares it."""
    size = os.fstat(output.fileno()).st_size
    return os.pread(output.fileno(), size, 0).decode(errors="replace")


def die_with_parent() -> None:
    """For a child of `start`, whose parent may be killed without warning."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def gloo_on_this_host() -> dict[str, str]:
    """The environment in which ranks meet without a network."""
    interface = os.getenv("GLOO_SOCKET_IFNAME", "lo")
    return {"GLOO_SOCKET_IFNAME": interface} if sys.platform == "linux" else {}


def same_imports() -> dict[str, str]:
    """The environment in which a child Python finds the modules that this one does."""
    return {"PYTHONPATH": os.pathsep.join(sys.path)}

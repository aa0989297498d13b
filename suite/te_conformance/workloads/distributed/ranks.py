"""Real processes on torch.distributed: NCCL on GPUs, gloo on CPUs."""

import os
import pickle
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, distributed

from te_conformance import processes
from te_conformance.targets.base import Declined, Missing
from te_conformance.targets.registry import TARGETS

WORLD = 2
# Starting TE and NCCL can take a minute on a cold file system; the work takes seconds.
TIMEOUT_SECONDS = 180.0
# How long a rank that has raised waits for the others to raise too.
SECONDS_TO_AGREE = 2.0
_SPOILS_THE_DEVICE = re.compile("CUDA|NCCL|cuBLAS|cuDNN")

Work = Callable[..., dict[str, Tensor]]
"""Called on each rank with the target, the rank and further arguments."""


class RankFailure(AssertionError):
    pass


class Ranks:
    """Starts the rank processes lazily, and kills them all as soon as one fails.

    Ranks that all raise the same error are still in step, and stay for the next work.
    """

    def __init__(self, device: str, imports: Sequence[str] = (), first_gpu: int = 0) -> None:
        self.device, self.imports, self.first_gpu = device, imports, first_gpu
        self.processes: dict[Connection, processes.Child] = {}

    def run(
        self, work: Work, target: str, *args: object, timeout: float = TIMEOUT_SECONDS
    ) -> list[dict[str, Tensor]]:
        try:
            if not self.processes:
                self._start()
            for connection in self.processes:
                with suppress(ConnectionError):  # A dead rank is reported below.
                    connection.send_bytes(pickle.dumps((work, target, args)))
            answers = self._collect(time.monotonic() + timeout, timeout)
        except BaseException:
            self.close()
            raise
        raised = {rank: answer for rank, answer in answers.items() if not isinstance(answer, dict)}
        if not raised:
            return [answers[rank] for rank in range(WORLD)]
        rank, error = next(iter(raised.items()))
        in_step = [other.summary for other in raised.values()] == [error.summary] * WORLD
        if not in_step or _SPOILS_THE_DEVICE.search(error.summary):
            self.close()
        if in_step and error.unavailable:
            raise error.unavailable
        raise RankFailure(f"rank {rank} ended its work with an error\n{error.traceback[-4000:]}")

    def close(self) -> None:
        processes.kill(self.processes.values())
        for connection in self.processes:
            connection.close()
        if self.processes:
            self.folder.cleanup()
        self.processes = {}

    def _start(self) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="te-conformance-ranks-")
        environment = processes.same_imports() | processes.gloo_on_this_host()
        for rank in range(WORLD):
            ours, theirs = Pipe()
            device = f"cuda:{self.first_gpu + rank}" if self.device == "cuda" else self.device
            arguments = [str(rank), str(theirs.fileno()), device, self.folder.name]
            with theirs, self._log(rank).open("wb") as log:
                command = [sys.executable, "-m", __name__, *arguments, *self.imports]
                self.processes[ours] = processes.start(command, log, environment, [theirs.fileno()])

    def _collect(self, deadline: float, timeout: float) -> dict[int, Any]:
        """The answers in their order of arrival. After an error, some may be missing."""
        waiting = {connection: rank for rank, connection in enumerate(self.processes)}
        results, raised = {}, False
        while waiting:
            ready = wait(list(waiting), max(0, deadline - time.monotonic()))
            if not ready and raised:
                break
            if not ready:
                raise self._failure(min(waiting.values()), f"gave no answer in {timeout:g} s")
            for connection in [c for c in waiting if c in ready]:
                rank = waiting.pop(connection)
                try:
                    results[rank] = pickle.loads(connection.recv_bytes())
                except (EOFError, ConnectionError):
                    status = self.processes[connection].wait()
                    raise self._failure(rank, f"ended with status {status}") from None
                if not isinstance(results[rank], dict):
                    raised, deadline = True, time.monotonic() + SECONDS_TO_AGREE
        return results

    def _failure(self, rank: int, what: str) -> RankFailure:
        output = self._log(rank).read_text(errors="replace")[-4000:]
        return RankFailure(f"rank {rank} {what}\n{output}")

    def _log(self, rank: int) -> Path:
        return Path(self.folder.name, f"rank{rank}.log")


def _serve(rank: int, connection: Connection, device: torch.device, folder: str) -> None:
    torch.set_num_threads(1)
    if device.type == "cuda":
        torch.cuda.set_device(device.index)
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=WORLD)
    while True:
        work, name, args = pickle.loads(connection.recv_bytes())
        target = TARGETS[name](device)
        target.reset()
        connection.send_bytes(pickle.dumps(_answer(work, target, rank, *args)))


def _answer(work: Work, *args: object) -> object:
    """The results, or a description of the error, which itself may not pickle."""
    try:
        return {name: tensor.detach().cpu() for name, tensor in work(*args).items()}
    except Exception as error:
        unavailable, text = isinstance(error, Missing | Declined) and error, traceback.format_exc()
        return SimpleNamespace(summary=str(error), traceback=text, unavailable=unavailable)


if __name__ == "__main__":
    _rank, _descriptor, _device, _folder, *_imports = sys.argv[1:]
    processes.die_with_parent()
    try:
        for _module in _imports:
            import_module(_module)
        _serve(int(_rank), Connection(int(_descriptor)), torch.device(_device), _folder)
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # An orderly exit would wait for the other ranks.

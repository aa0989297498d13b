"""Tests the links between a node's GPUs with all-reduces whose sums are known."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from te_conformance import processes
from te_conformance.nodes import launch
from te_conformance.nodes.findings import Finding, of_error

# Starting NCCL can take a minute on a cold file system; the work takes seconds.
SECONDS = 180.0
_RANK = "from te_conformance.workloads.distributed.all_reduce import main; main()"
# The ranks meet on this node alone, unless the site says otherwise.
_LOCAL = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_MNNVL_ENABLE": "0"}


def check(uuids: Sequence[str], seconds: float = SECONDS) -> Finding | None:
    gpus = [uuid for uuid in uuids if not uuid.startswith("MIG-")]  # NCCL cannot join slices.
    if len(gpus) < 2:
        return None
    environment = {name: os.getenv(name, value) for name, value in _LOCAL.items()}
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    until = time.monotonic() + min(seconds, SECONDS)
    with tempfile.TemporaryDirectory() as scratch, launch.ending() as ranks:
        logs = [Path(scratch, f"{rank}.log") for rank in range(len(gpus))]
        for rank, log in enumerate(logs):
            command = [sys.executable, "-c", _RANK, str(rank), str(len(gpus)), scratch]
            with log.open("wb") as output:
                ranks.append(processes.start(command, output, environment))
        while (statuses := [rank.poll() for rank in ranks]) != [0] * len(ranks):
            for status, log in zip(statuses, logs, strict=True):
                if status:  # The others would wait for it.
                    lines = log.read_text(errors="replace").strip().splitlines()
                    return of_error(f"all-reduce: {lines[-1] if lines else f'status {status}'}")
            if time.monotonic() > until:
                code = "hung" if seconds >= SECONDS else "out-of-time"
                return Finding(code, f"an all-reduce over {len(gpus)} GPUs did not end")
            time.sleep(0.1)
        return _blame(gpus, [json.loads(log.with_suffix(".json").read_text()) for log in logs])


def _blame(gpus: list[str], wrong: list[list[list[int]]]) -> Finding | None:
    """`wrong` has, for each rank, the groups in which it got a wrong sum."""
    groups = {frozenset(group) for seen in wrong for group in seen}
    if not groups:
        return None
    witnesses = {rank for rank, seen in enumerate(wrong) if seen}
    suspects = witnesses if len(witnesses) == 1 else frozenset.intersection(*groups)
    if len(suspects) == 1:
        detail = "all-reduces give wrong sums, and only with this GPU"
        return Finding("wrong-all-reduce", detail, gpu=gpus[min(suspects)])
    return Finding("wrong-all-reduce", f"an all-reduce over {len(gpus)} GPUs gives wrong sums")

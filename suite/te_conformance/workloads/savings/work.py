"""Counts work that changes no result: needless casts, waits for the device and host memory."""

import gc
import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor

from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Measure
from te_conformance.machine import memory
from te_conformance.spec.grid import Row
from te_conformance.targets.base import Parts
from te_conformance.workloads.grid.training import Training

WINDOWS = 3
# What malloc may take from the system at a time without anything having leaked.
HEAP_STEP = 2**20


class _Steps:
    """A row of the grid that takes the same step again and again, after a first one."""

    def __init__(self, target: Parts, row: Row, seed: int) -> None:
        self.run = Training(target, row, seed)
        self.run.model.update(0, seed)
        for use in self.run.uses:
            use.before_step(self.run, 0)
        self.batch = self.run.batch(0, 0)
        self.train()

    def train(self) -> None:
        self.run.backward(self.batch, self.run.forward(self.batch, self.run.recipe))
        self.run.model.clear_gradients()
        self.batch.x.grad = None

    @torch.no_grad()
    def evaluate(self) -> None:
        self.run.forward(self.batch, self.run.recipe)


def unread_copies(target: Parts, row: Row, seed: int) -> Iterator[Measure]:
    with target.repeatable({}):
        steps = _Steps(target, row, seed)
        for name, step in {"training": steps.train, "evaluation": steps.evaluate}.items():
            with target.copies() as copies:
                step()
            why = "without any, the calls into TE's compiled part were not seen"
            yield Measure(f"quantized copies in {name}", len(copies), why, low=1, best=len(copies))
            unread = Counter(copy.origin for copy in copies if not copy.read)
            yield Measure(
                f"quantized copies that no GEMM reads in {name}",
                unread.total(),
                "a copy costs a pass over the tensor, and its memory",
                high=0,
                where="; ".join(f"{count} times, {origin}" for origin, count in unread.items()),
            )


def cache_use(target: Parts, row: Row, seed: int) -> list[Measure]:
    def outputs(weights_change: bool) -> list[Tensor]:
        run, found = _Steps(target, row, seed).run, []
        if weights_change:
            for parameter in run.model.blocks.parameters():
                parameter.data.mul_(-1 if parameter.dim() == 2 else 1)  # Its amax stays.
        for microbatch in (1, 0):
            batch = run.batch(1, microbatch)
            y = run.forward(batch, run.recipe)
            found.append(y.detach().clone())
            run.backward(batch, y)
        return found

    with target.repeatable({}):
        (cached, renewed), (later, first) = outputs(True), outputs(False)
    moved = (renewed != first).float().mean().item()
    return [
        equal("a later microbatch's output", cached, later, "it reads the cache, not the weight"),
        Measure(
            "share of a first microbatch's output that follows the weight",
            moved,
            "it renews the cache",
            low=0.5,
            best=1,
        ),
    ]


def waits(target: Parts, row: Row, seed: int) -> Measure:
    """It sees torch's calls, and not those of TE's compiled part."""
    with target.repeatable({}) if row.has("make_graphed_callables") else nullcontext():
        steps, where = _Steps(target, row, seed), ""
        torch.cuda.set_sync_debug_mode("error")
        try:
            steps.train()
            steps.evaluate()
        except RuntimeError as error:
            if "synchronizing CUDA operation" not in str(error):
                raise
            frames = traceback.extract_tb(error.__traceback__)
            last = [frames[0], *(f for f in frames if "/transformer_engine/" in f.filename)][-1]
            where = f"in {last.name} ({Path(last.filename).name}:{last.lineno})"
        finally:
            torch.cuda.set_sync_debug_mode("default")
    why = "while the host waits, it queues no kernels and the device runs dry"
    return Measure("waits for the device", bool(where), why, high=0, where=where)


def host_growth(target: Parts, row: Row, seed: int, repeats: int) -> list[Measure]:
    """A leak shows in every window of steps, and a cache that fills up only in the first."""
    steps, levels = _Steps(target, row, seed), []
    gc.freeze()
    try:
        for window in range(WINDOWS + 1):
            for _ in range(repeats * bool(window)):
                steps.train()
                steps.evaluate()
            gc.collect()
            sys._clear_type_cache()  # It keeps the last 4096 names that were looked up.
            levels.append((sys.getallocatedblocks(), memory.resident_bytes()))
    finally:
        gc.unfreeze()
    objects, resident = torch.tensor(levels, device="cpu").diff(dim=0).amin(0).tolist()
    why = "a leak keeps at least one in each step"
    return [
        Measure("Python objects gained in a step", objects / repeats, why, high=0.9),
        Measure(
            f"host bytes gained in {repeats} steps",
            resident,
            "malloc takes memory in steps, and then reuses it",
            high=HEAP_STEP,
        ),
    ]

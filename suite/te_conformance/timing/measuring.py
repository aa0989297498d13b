"""Measures one workload on one target."""

import gc
import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from te_conformance import __version__
from te_conformance.judge.measure import Measure
from te_conformance.machine import memory
from te_conformance.machine.description import Machine
from te_conformance.machine.telemetry import Card, watching
from te_conformance.processes import NEIGHBOURS
from te_conformance.store.baselines import SUITE, Conditions, Entry, Run
from te_conformance.store.timings import TimingResult
from te_conformance.targets.base import Target
from te_conformance.timing import launches, timer, verdict
from te_conformance.timing.peaks import dense_peak
from te_conformance.timing.workloads import Workload

# More than the libraries' workspaces, and little enough to leave a small GPU room for any workload.
LEFTOVER_BYTES = 256 * 2**20
# The peak comes from the highest clock that NVML reports, which is rounded.
MOST_OF_PEAK = 1.05


@dataclass(frozen=True)
class Measurement:
    result: TimingResult
    samples: list[float]
    output: Tensor
    """A little of what the last call computed."""

    def plausibility(self) -> list[Measure]:
        output, share = self.output, self.result.share_of_peak
        wrong = output.numel() if not output.any() else int((~output.isfinite()).sum())
        why = "a timing counts only if the work was done"
        measures = [Measure("results that are not finite, or all zero", wrong, why, high=0)]
        if share:
            why = "no card exceeds its tensor cores' peak; the kernel or the timer skipped work"
            measures.append(
                Measure("share of the card's dense peak", share, why, high=MOST_OF_PEAK)
            )
        return measures


def run_once(workload: Workload, target: Target, seed: int) -> None:
    """Runs what `measure` would time."""
    with _as_in_a_new_process(target):
        workload.prepare(target, seed).call()


def measure(
    workload: Workload, target: Target, machine: Machine, seed: int, own_processes: int = 1
) -> Measurement:
    def twice() -> None:
        job = workload.prepare(target, seed)
        job.call()
        job.call()
        target.reset()

    gpu = machine.gpu
    card = Card(gpu.uuid) if gpu else None
    with _as_in_a_new_process(target):
        job = workload.prepare(target, seed)
        with watching(card) as telemetry:
            timing = timer.measure(job.call, target.device, workload.rounds)
        triton = timer.by_triton(job.call) if gpu and workload.rounds.kernel else None
        output, weight_bytes = job.call().flatten()[-4096:].cpu().double(), job.weight_bytes
        launched = launches.count(job.call, target)
        del job
        target.reset()
        # Last, when all is compiled: Inductor's tuning takes memory, but only if its cache is cold.
        peak_memory = memory.usage(twice, target.device).peak

    card_id = hashlib.sha256(gpu.uuid.encode()).hexdigest()[:8] if gpu else None
    run = Run.of(timing.samples, timing.host, card_id)
    rate, peak = workload.amount / run.median_ms * 1000 or None, None
    if gpu and card and workload.unit == "TFLOP/s":
        recipe = workload.precision.recipe
        bits = recipe.bits if recipe else 16
        peak = dense_peak(gpu, card.max_sm_clock_mhz(), bits)
    conditions = Conditions(
        stack=machine.stack | {SUITE: __version__},
        flags=machine.flags,
        seed=seed,
        host_cpu=machine.cpu,
        power_limit_w=telemetry.power_limit_w,
    )
    entry = Entry(
        workload_version=workload.version,
        conditions=conditions,
        peak_memory_bytes=peak_memory,
        runs=[run],
        launches=launched,
    )
    result = TimingResult(
        target=target.name,
        workload=workload.name,
        precision=str(workload.precision),
        entry=entry,
        emulated=getattr(workload.precision.recipe, "scaling", None) in target.emulated,
        spread=verdict.spread(run),
        host_bound=verdict.is_host_bound(run),
        rate=rate,
        unit=workload.unit,
        share_of_peak=rate * 1e12 / peak if rate and peak else None,
        over_do_bench=run.median_ms / 1000 / triton if triton else None,
        weight_bytes=weight_bytes,
        telemetry=telemetry.summary() if gpu else {},
        disturbance=telemetry.disturbance(own_processes) or _crowded_host(run),
    )
    return Measurement(result, timing.samples, output)


@contextmanager
def _as_in_a_new_process(target: Target) -> Iterator[None]:
    """Forgets what earlier checks left, so that a timing does not depend on which of them ran."""
    target.reset()
    # TE compiles its GELU and bias-add. After a second shape Dynamo compiles for any shape, and
    # after 8 variants it runs new ones eagerly. Inductor's disk cache outlives the reset.
    if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled, and importing it is slow.
        torch.compiler.reset()
    # With NVTE_TORCH_COMPILE=0 TE uses TorchScript, which keeps the plan for its first shapes.
    with suppress(AttributeError):  # There is no public way, and TorchScript is being removed.
        for function in torch.jit._state._python_cu.get_functions():  # type: ignore[func-returns-value, attr-defined]
            function._debug_flush_compilation_cache()
    # A full collection walks all of torch's objects, which takes longer than timing a kernel.
    if target.device.type == "cuda" and torch.cuda.memory_allocated() > LEFTOVER_BYTES:
        gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _crowded_host(run: Run) -> str | None:
    crowded = os.environ.get(NEIGHBOURS, "0") != "0" and verdict.is_host_bound(run)
    return "it is bound by a host that other runs were using" if crowded else None

"""Measures one workload on one target."""

import hashlib
import os
from dataclasses import dataclass

from torch import Tensor

from te_conformance.judge import timing as judge
from te_conformance.machine import memory, timer
from te_conformance.machine.description import Machine
from te_conformance.machine.peaks import dense_peak
from te_conformance.machine.telemetry import Card, watching
from te_conformance.nodes.launch import NEIGHBOURS
from te_conformance.store.baselines import Conditions, Entry, Run
from te_conformance.store.timings import TimingResult
from te_conformance.targets.base import Target
from te_conformance.workloads.timed import Workload


@dataclass(frozen=True)
class Measurement:
    result: TimingResult
    samples: list[float]
    output: Tensor
    """A little of what the last call computed."""


def measure(
    workload: Workload, target: Target, machine: Machine, seed: int, own_processes: int = 1
) -> Measurement:
    def twice() -> None:
        job = workload.prepare(target, seed)
        job.call()
        job.call()
        target.reset()

    peak_memory = memory.usage(twice, target.device).peak
    gpu, job = machine.gpu, workload.prepare(target, seed)
    card = Card(gpu.uuid) if gpu else None
    with watching(card) as telemetry:
        timing = timer.measure(job.call, target.device, workload.rounds)
    triton = timer.by_triton(job.call) if gpu and workload.rounds.kernel else None
    output = job.call().flatten()[-4096:].cpu().double()
    target.reset()

    card_id = hashlib.sha256(gpu.uuid.encode()).hexdigest()[:8] if gpu else None
    run = Run.of(timing.samples, timing.host, card_id)
    rate, peak = workload.amount / run.median_ms * 1000 or None, None
    if gpu and card and workload.unit == "TFLOP/s":
        recipe = workload.precision.recipe
        bits = 16 if recipe is None else 4 if recipe.scaling == "nvfp4" else 8
        peak = dense_peak(gpu, card.max_sm_clock_mhz(), bits)
    conditions = Conditions(
        stack=machine.stack,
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
    )
    result = TimingResult(
        target=target.name,
        workload=workload.name,
        precision=str(workload.precision),
        entry=entry,
        emulated=getattr(workload.precision.recipe, "scaling", None) in target.emulated,
        spread=judge.spread(run),
        host_bound=judge.is_host_bound(run),
        rate=rate,
        unit=workload.unit,
        share_of_peak=rate * 1e12 / peak if rate and peak else None,
        over_do_bench=run.median_ms / 1000 / triton if triton else None,
        weight_bytes=job.weight_bytes,
        telemetry=telemetry.summary() if gpu else {},
        disturbance=telemetry.disturbance(own_processes) or _crowded_host(run),
    )
    return Measurement(result, timing.samples, output)


def _crowded_host(run: Run) -> str | None:
    crowded = os.environ.get(NEIGHBOURS, "0") != "0" and judge.is_host_bound(run)
    return "it is bound by a host that other runs were using" if crowded else None

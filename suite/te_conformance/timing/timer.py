"""Times a call on its device. Times are in seconds."""

import gc
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch
from torch.nn.modules.module import register_module_forward_hook

Call = Callable[[], object]

# A kernel gets the warm-up, duration and cache flush of `triton.testing.do_bench`.
KERNEL_WARMUP, KERNEL_DURATION, MOST_ROUNDS = 0.025, 0.1, 1000
L2_FLUSH_BYTES = 256 * 2**20
HOST_ROUNDS = 5
# A CPU's runs differ by far more than the median of ten samples does.
CPU_WARMUP, CPU_ROUNDS = 2, 10

_SCHEDULER = Path("/proc/thread-self/schedstat")


@dataclass(frozen=True)
class Rounds:
    warmup: int = 10
    timed: int = 30
    kernel: bool = False
    """On a GPU, a kernel starts from a cold L2 and runs as many rounds as fill a tenth second."""


@dataclass(frozen=True)
class Timing:
    samples: list[float]
    host: float | None = None
    """What the host needs to launch one call. None on a CPU, where that is all there is."""


def measure(call: Call, device: torch.device, rounds: Rounds) -> Timing:
    with _without_collection():
        return _on_cuda(call, rounds) if device.type == "cuda" else _on_cpu(call, rounds)


def by_triton(call: Call) -> float | None:
    """A second opinion on a kernel's time, where Triton works."""
    try:
        from triton.testing import do_bench

        return do_bench(call, return_mode="median") / 1000
    except Exception:  # It may be absent, and it needs a C compiler to start.
        return None


def _on_cuda(call: Call, rounds: Rounds) -> Timing:
    cache = torch.empty(L2_FLUSH_BYTES // 4 * rounds.kernel, dtype=torch.int32, device="cuda")

    def run(count: int) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in "se"] for _ in range(count)]
        for start, end in events:
            cache.zero_()
            start.record()
            call()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in events]

    estimate, count = median(run(rounds.warmup)), rounds.timed
    if rounds.kernel:
        run(min(math.ceil(KERNEL_WARMUP / estimate), MOST_ROUNDS))
        count = max(count, min(math.ceil(KERNEL_DURATION / estimate), MOST_ROUNDS))
    samples = run(count)
    return Timing(samples, median(_host_time(call) for _ in range(HOST_ROUNDS)))


def _host_time(call: Call) -> float:
    """What launching takes, without any wait for the GPU.

    CUDA's queue holds about 1,000 launches. Once it is full the host goes at the GPU's pace, and
    looks like the bottleneck. So the queue is drained at each module, forward and backward, and
    the time that this takes is left out.
    """
    waited = 0.0

    def drain(_: object = None) -> None:
        nonlocal waited
        start = time.perf_counter()
        torch.cuda.synchronize()
        waited += time.perf_counter() - start

    def after_forward(module: object, inputs: object, output: object) -> None:
        drain()
        if isinstance(output, torch.Tensor) and output.grad_fn:
            output.register_hook(drain)

    with register_module_forward_hook(after_forward):
        start = time.perf_counter()
        call()
        host = time.perf_counter() - start - waited
    torch.cuda.synchronize()
    return host


def _on_cpu(call: Call, rounds: Rounds) -> Timing:
    """On one thread, less the time spent waiting for a core: other processes then matter little."""
    samples, warmup = [], min(rounds.warmup, CPU_WARMUP)
    with single_thread():
        for _ in range(warmup + min(rounds.timed, CPU_ROUNDS)):
            start, waited = time.perf_counter(), _waited_for_a_core()
            call()
            samples.append(waited - _waited_for_a_core() + time.perf_counter() - start)
    return Timing(samples[warmup:])


def _waited_for_a_core() -> float:
    return int(_SCHEDULER.read_bytes().split()[1]) / 1e9 if _SCHEDULER.exists() else 0.0


@contextmanager
def single_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _without_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

"""Measures and poisons memory, on a GPU or a CPU."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.autograd.profiler import profile, record_function

_MARK = "te-conformance: "


@dataclass(frozen=True)
class Usage:
    peak: int
    """Peak bytes above the final allocation, so excluding persistent workspaces."""
    kept: int
    """The bytes that stay allocated."""


def usage(run: Callable[[], object], device: torch.device) -> Usage:
    """On a GPU it includes the allocator's rounding, as stored baselines do."""

    def run_and_collect() -> Iterator[str]:
        gc.freeze()  # Freeing older garbage would distort the measurement.
        try:
            run()
            gc.collect()
        finally:
            gc.unfreeze()
        yield "end"

    if device.type == "cuda":
        gc.collect()  # Free tensors of earlier checks, or a small GPU runs out of memory.
    return usages(run_and_collect(), device, rounded=True)["end"]


def usages(moments: Iterator[str], device: torch.device, rounded: bool = False) -> dict[str, Usage]:
    """At each moment: what has been kept since the start, and the peak since the moment before."""
    return _on_cuda(moments, rounded) if device.type == "cuda" else _on_cpu(moments)


def _on_cuda(moments: Iterator[str], rounded: bool) -> dict[str, Usage]:
    # Only torch's own allocator rounds, and only it counts what was requested.
    requested = not rounded and torch.cuda.get_allocator_backend() == "native"
    statistic = "requested_bytes" if requested else "allocated_bytes"

    def read() -> tuple[int, int]:
        statistics = torch.cuda.memory_stats()
        return statistics[f"{statistic}.all.current"], statistics[f"{statistic}.all.peak"]

    def since_last_time() -> tuple[int, int]:
        peak = read()[1]
        # A block that another stream used is freed by the first allocation after that use.
        torch.cuda.synchronize()
        torch.empty(1, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        return read()[0], peak

    torch.empty(1, device="cuda")  # There are no statistics before the first allocation.
    start, _ = since_last_time()
    levels = {moment: since_last_time() for moment in moments}
    return {moment: Usage(peak - now, now - start) for moment, (now, peak) in levels.items()}


def _on_cpu(moments: Iterator[str]) -> dict[str, Usage]:
    with profile(profile_memory=True, use_kineto=True) as recording:
        for moment in moments:
            with record_function(_MARK + moment):
                pass
    assert recording.kineto_results is not None
    events = (e for e in recording.kineto_results.events() if e.name().startswith(("[mem", _MARK)))
    found, level, peak = {}, 0, 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        if event.name().startswith(_MARK):
            found[event.name().removeprefix(_MARK)], peak = Usage(peak - level, level), level
        else:
            level += event.nbytes()
            peak = max(peak, level)
    return found


def resident_bytes() -> int:
    """The host memory of this process."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@contextmanager
def poisoned(fill: bool = True) -> Iterator[None]:
    """Fills what `empty` returns, also to C++ callers: floats with NaN, and bytes with 0xFF.

    torch does that only in deterministic mode, which also chooses other kernels. Without `fill`
    the same kernels run on memory as it comes.
    """
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    filled = torch._C._get_deterministic_fill_uninitialized_memory()
    # The public setter would import Inductor.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    torch._C._set_deterministic_fill_uninitialized_memory(fill)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(enabled, warn_only=warn_only)
        torch._C._set_deterministic_fill_uninitialized_memory(filled)

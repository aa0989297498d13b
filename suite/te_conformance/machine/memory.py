"""Measures and poisons tensor memory, on a GPU or a CPU."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.autograd.profiler import profile


@dataclass(frozen=True)
class Usage:
    peak: int
    """Peak bytes above the final allocation, so excluding persistent workspaces."""
    kept: int
    """The bytes that stay allocated."""


def usage(run: Callable[[], object], device: torch.device) -> Usage:
    def run_and_collect() -> None:
        gc.freeze()  # Freeing older garbage would distort the measurement.
        try:
            run()
            gc.collect()
        finally:
            gc.unfreeze()

    return (_on_cuda if device.type == "cuda" else _on_cpu)(run_and_collect)


def _on_cuda(run: Callable[[], None]) -> Usage:
    gc.collect()  # Free tensors of earlier checks, or a small GPU runs out of memory.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    after = torch.cuda.memory_allocated()
    return Usage(torch.cuda.max_memory_allocated() - after, after - before)


def _on_cpu(run: Callable[[], None]) -> Usage:
    with profile(profile_memory=True, use_kineto=True) as recording:
        run()
    assert recording.kineto_results is not None
    events = [event for event in recording.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    levels = list(accumulate(changes, initial=0))
    return Usage(max(levels) - levels[-1], levels[-1])


@contextmanager
def poisoned(device: torch.device) -> Iterator[None]:
    """Makes uninitialised memory hold NaN."""
    if device.type == "cuda":
        # The caching allocator reuses these blocks. Deterministic mode would pick other kernels.
        blocks = [torch.full((2**n,), torch.nan, device=device) for n in [*range(8, 22)] * 4]
        del blocks
        yield
        return
    # malloc may return freed blocks to the system, but deterministic mode fills each torch.empty.
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)

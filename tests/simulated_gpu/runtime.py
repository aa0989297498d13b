"""What `torch.cuda` answers on the simulated card."""

import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from simulated_gpu import cards, devices, memory
from simulated_gpu.graphs import Graph, Stream

_STREAM = Stream()
_current = SimpleNamespace(index=0)


class Event(Stream):
    """It reads the CPU's clock."""

    def record(self, stream=None):
        self.seconds = time.perf_counter()

    def elapsed_time(self, end):
        return (end.seconds - self.seconds) * 1000


def _nothing(*args, **kwargs):
    return None


def _synchronize(device=None):
    devices.wait()
    if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        time.sleep(0.01)  # gloo's threads drop their tensors just after they have reported the end.


@contextmanager
def _selected(device):
    index, outer = getattr(device, "index", device), _current.index
    _current.index = index if isinstance(index, int) and index >= 0 else outer
    try:
        yield
    finally:
        _current.index = outer


def functions(card):
    """By their names in `torch.cuda`."""
    major, minor = card.capability

    def properties(device=None):
        return SimpleNamespace(
            name=card.name,
            major=major,
            minor=minor,
            multi_processor_count=card.multiprocessors,
            total_memory=card.memory_mib * 2**20,
            uuid=cards.uuid(_current.index),
        )

    return {
        "is_available": lambda: True,
        "device_count": lambda: card.count,
        "current_device": lambda: _current.index,
        "set_device": lambda index: setattr(_current, "index", index),
        "device": _selected,
        "get_device_properties": properties,
        "get_device_capability": lambda device=None: card.capability,
        "is_bf16_supported": lambda **_: major >= 8,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
        "default_generators": (torch.default_generator,) * card.count,
        "_lazy_call": lambda function, **_: function(),
        "manual_seed": torch.default_generator.manual_seed,
        "memory_allocated": lambda device=None: memory.Allocation.allocated,
        "max_memory_allocated": lambda device=None: memory.Allocation.peak,
        "memory_stats": memory.statistics,
        "get_allocator_backend": lambda: "native",
        "mem_get_info": lambda device=None: (2**23, card.memory_mib * 2**20),
        "reset_peak_memory_stats": memory.reset_peak,
        "synchronize": _synchronize,
        "set_sync_debug_mode": devices.set_sync_debug_mode,
        "Event": Event,
        "Stream": Stream,
        "stream": lambda stream: nullcontext(),
        "current_stream": lambda device=None: _STREAM,
        "CUDAGraph": Graph,
        "graph": lambda graph, pool=None, **options: graph.capture(),
        "is_current_stream_capturing": lambda: Graph.capturing,
        "nvtx": SimpleNamespace(
            range=lambda *_: nullcontext(), range_push=_nothing, range_pop=_nothing
        ),
    }

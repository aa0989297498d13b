"""What TE's sources see in place of `torch.cuda`: one Hopper GPU."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

from te_stand_in.graphs import Graph, Stream

CAPABILITY = (9, 0)
_THE_STREAM = Stream()


class PretendCuda:
    nvtx = SimpleNamespace(
        range=lambda *_: nullcontext(), range_push=lambda *_: None, range_pop=lambda: None
    )

    CUDAGraph, Stream = Graph, Stream

    def __getattr__(self, name):
        return getattr(torch.cuda, name)

    def is_available(self):
        return True

    def current_device(self):
        return torch.device("cpu")

    def get_device_capability(self, device=None):
        return CAPABILITY

    def get_device_properties(self, device=None):
        return SimpleNamespace(major=CAPABILITY[0], minor=CAPABILITY[1], multi_processor_count=132)

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def is_current_stream_capturing(self):
        return Graph.capturing

    def graph(self, graph, pool=None, **options):
        return graph.capture()

    def device(self, device):
        return nullcontext()

    def stream(self, stream):
        return nullcontext()

    def current_stream(self, device=None):
        return _THE_STREAM

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def synchronize(self, device=None):
        pass

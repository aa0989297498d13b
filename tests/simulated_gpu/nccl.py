"""What NCCL accepts and gloo does not: it sees only flat buffers, and can group its calls."""

from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import torch

from simulated_gpu.cublas import require

_DONE = SimpleNamespace(wait=lambda: None)


def _waiting_once(transfer):
    """A second wait returns at once. In gloo it would wait for another transfer."""
    return lambda *args: SimpleNamespace(wait=cache(transfer(*args).wait))


def install():
    gather = torch.distributed.all_gather_into_tensor

    def all_gather_into_tensor(output_tensor, input_tensor, group=None, async_op=False):
        dense = output_tensor.is_contiguous() and input_tensor.is_contiguous()
        require(dense, "Tensors must be contiguous")
        return gather(output_tensor.view(-1), input_tensor.view(-1), group, async_op)

    group = torch.distributed.ProcessGroup
    group.send, group.recv = _waiting_once(group.send), _waiting_once(group.recv)
    torch.distributed.all_gather_into_tensor = all_gather_into_tensor
    torch.distributed._coalescing_manager = _one_by_one


@contextmanager
def _one_by_one(group=None, device=None, async_ops=False):
    yield _DONE

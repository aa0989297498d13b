"""FP32 master weights, sharded and written back as Megatron's distributed optimizer does."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from te_conformance.targets.base import Missing, Parts

ALIGNMENT = 64
"""Each parameter and each rank's stretch of a buffer starts at a multiple of this many elements."""
# TE cannot move an MXFP8 tensor into a buffer, so Megatron gathers it unquantized and copies it in.
_ELEMENTS_PER_BYTE = {"Float8Tensor": 1, "Float8BlockwiseQTensor": 1, "NVFP4Tensor": 2}


class Shard(NamedTuple):
    """A stretch of a flattened parameter. `master` is empty where other ranks own all of it."""

    parameter: Tensor
    start: int
    master: Tensor

    def of(self, whole: Tensor) -> Tensor:
        return whole.flatten()[self.start :][: self.master.numel()]


class MasterWeights:
    """Moves the parameters into flat buffers, and owns this rank's stretch of each.

    `group` is the default process group unless given. For a single process see `one_rank`.
    """

    def __init__(self, target: Parts, parameters: Iterable[Tensor], group: Any = None) -> None:
        self.target, self.group = target, group
        kinds: dict[tuple[torch.dtype, int], list[Tensor]] = {}
        for parameter in (p for p in parameters if p.numel()):
            packed = _ELEMENTS_PER_BYTE.get(type(parameter).__name__)
            kind = (torch.uint8, packed) if packed else (parameter.dtype, 1)
            kinds.setdefault(kind, []).append(parameter)
        self.buffers = [_Buffer(target, members, *kind, group) for kind, members in kinds.items()]
        self.shards = [s for buffer in self.buffers for s in buffer.shards if s.master.numel()]
        """What this rank owns. Its optimizer updates their `master`s."""

    @torch.no_grad()
    def write_back(self, manual: bool = True) -> None:
        """Every rank then has the new weights. Unless `manual`, TE rebuilds transposes lazily."""
        for buffer in self.buffers:
            if buffer.data.dtype == torch.uint8:
                with _casting(self.target, buffer.shards, self.group, manual):
                    buffer.gather()
            else:
                buffer.copy_and_gather()


def write_whole(
    target: Parts, parameters: Sequence[Tensor], values: Sequence[Tensor], manual: bool = True
) -> None:
    """Casts `values` into quantized parameters, as master weights that one rank owns alone."""
    shards = [
        Shard(parameter, 0, value.to(target.device, torch.float32).flatten())
        for parameter, value in zip(parameters, values, strict=True)
    ]
    write_shards(target, shards, manual)


@torch.no_grad()
def write_shards(target: Parts, shards: list[Shard], manual: bool = True) -> None:
    """One rank's part of the way back, with nothing gathered from others."""
    with one_rank(), _casting(target, shards, None, manual):
        pass


@contextmanager
def one_rank() -> Iterator[None]:
    """A default process group of this process alone, unless there is a group already."""
    if distributed.is_initialized():
        yield
        return
    store = distributed.HashStore()  # type: ignore[attr-defined]
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        yield
    finally:
        distributed.destroy_process_group()


class _Buffer:
    def __init__(
        self, target: Parts, parameters: list[Tensor], dtype: torch.dtype, packed: int, group: Any
    ) -> None:
        self.group, self.ranks = group, distributed.get_world_size(group)
        rank = distributed.get_rank(group)
        *offsets, end = accumulate((_round_up(p.numel(), ALIGNMENT) for p in parameters), initial=0)
        length = _round_up(end, ALIGNMENT * self.ranks) // self.ranks
        self.data = torch.zeros(length * self.ranks // packed, dtype=dtype, device=target.device)
        self.own = self.data.chunk(self.ranks)[rank]
        self.shards, self.views = [], []
        for parameter, offset in zip(parameters, offsets, strict=True):
            start, stop = (max(0, r * length - offset) for r in (rank, rank + 1))
            master = _initial_values(parameter).flatten()[start:stop]
            self.shards.append(Shard(parameter, start, master.to(target.device, copy=True)))
            view = self.data[offset // packed :][: parameter.numel() // packed]
            self.views.append(view.view(*parameter.shape[:-1], -1))
            if dtype == torch.uint8:
                target.part("replace_raw_data")(parameter, self.views[-1])
            elif not is_quantized(parameter):
                parameter.data = self.views[-1].copy_(parameter.detach())

    def gather(self) -> None:
        if self.ranks > 1:
            distributed.all_gather_into_tensor(self.data, self.own, self.group)

    def copy_and_gather(self) -> None:
        for shard, view in zip(self.shards, self.views, strict=True):
            shard.of(view).copy_(shard.master)
        self.gather()
        for shard, view in zip(self.shards, self.views, strict=True):
            if is_quantized(shard.parameter):
                shard.parameter.data.copy_(view)


@contextmanager
def _casting(target: Parts, shards: list[Shard], group: Any, manual: bool) -> Iterator[None]:
    """Casts the shards into their parameters. The gather belongs inside."""
    parameters = [shard.parameter for shard in shards]
    masters = [shard.master if shard.master.numel() else None for shard in shards]
    starts = [shard.start if shard.master.numel() else None for shard in shards]
    finish = _post_processing(target) if manual else None
    options = {"manual_post_all_gather_processing": True} if finish else {}
    target.part("cast_master_weights_to_fp8")(parameters, masters, starts, group, **options)
    yield
    if finish:
        finish(parameters)


def _post_processing(target: Parts) -> Any:
    """Older releases always do this inside the cast."""
    try:
        target.part("cast_master_weights_to_fp8", "manual_post_all_gather_processing")
    except Missing:
        return None
    return target.part("post_all_gather_processing")


def _initial_values(parameter: Any) -> Tensor:
    """Under `preserve_high_precision_init_val`, those from before the parameter was quantized."""
    kept = getattr(parameter, "get_high_precision_init_val", lambda: None)()
    if kept is None:
        return parameter.detach().float()
    parameter.clear_high_precision_init_val()
    return kept.float()


def is_quantized(parameter: Tensor) -> bool:
    return hasattr(parameter, "quantize_")


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple

"""Uses that change how the blocks are called."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from te_conformance.spec import Recipe
from te_conformance.spec.grid import Row
from te_conformance.spec.options import DROPOUT
from te_conformance.targets.base import Parts
from te_conformance.workloads.grid.blocks import Block
from te_conformance.workloads.grid.use import Batch, Call, Make, Use

if TYPE_CHECKING:
    from te_conformance.workloads.grid.training import Training


class CachedWeights(Use):
    pattern = "is_first_microbatch"

    def arguments(self, first: bool) -> dict[str, bool]:
        return {"is_first_microbatch": first}

    def wrap_block(self, call: Call, block: int, recipe: Recipe | None) -> Call:
        """As in Megatron, only a module's first call in a step is marked."""
        if block == 0 or not self.row.has("called_twice"):
            return call
        return lambda x, **options: call(x, **options | {"is_first_microbatch": False})


class IdleExpert(Use):
    pattern = "idle_expert"

    def arguments(self, first: bool) -> dict[str, bool]:
        return {"idle_group": first}


class _Recomputing(Use):
    recomputations = 1

    def recomputed(self, function: Call, *args: Any, **kwargs: Any) -> Tensor:
        reentrant = not self.row.has("use_reentrant:False")
        return self.target.checkpoint(function, *args, use_reentrant=reentrant, **kwargs)


class Checkpoint(_Recomputing):
    pattern = "checkpoint"

    def wrap_block(self, call: Call, block: int, recipe: Recipe | None) -> Call:
        return partial(self.recomputed, call)


class CheckpointByKeywords(_Recomputing):
    pattern = "checkpoint:keywords"

    def wrap_block(self, call: Call, block: int, recipe: Recipe | None) -> Call:
        return lambda x, **options: self.recomputed(call, x=x, **options)


class NestedCheckpoint(_Recomputing):
    pattern = "checkpoint:nested"
    recomputations = 2

    def wrap_block(self, call: Call, block: int, recipe: Recipe | None) -> Call:
        return lambda x, **options: self.recomputed(partial(self.recomputed, call, **options), x)


class CheckpointAroundAutocast(_Recomputing):
    pattern = "checkpoint:around_autocast"

    def wrap_model(self, call: Call, batch: Batch, recipe: Recipe | None) -> Call:
        return partial(self.recomputed, call)


class Offload(Use):
    pattern = "get_cpu_offload_context"

    def wrap_block(self, call: Call, block: int, recipe: Recipe | None) -> Call:
        if not torch.is_grad_enabled():
            return call
        if block == 0:  # One context follows a microbatch through both blocks.
            self.offloading = self.target.offloading(2)
        context, release = self.offloading
        return lambda x, **options: release(inside(lambda: context, call)(x, **options))


class AutocastPerBlock(Use):
    pattern = "autocast:per_block"

    def wrap_block(self, call: Call, block: int, recipe: Recipe | None) -> Call:
        return inside(partial(self.target.autocast, recipe), call)


class DelayedWeightGradients(Use):
    """Graphs share their memory, so they must be replayed in the order of their capture.

    Under graphs, each block's weight gradient therefore comes straight after its backward pass.
    """

    pattern = "delay_wgrad_compute"

    cut: tuple[Tensor, Tensor] | None = None
    """The first block's output, and the leaf that the second block got in its place."""

    def wrap_block(self, call: Call, block: int, recipe: Recipe | None) -> Call:
        def cut_off(x: Tensor, **options: bool) -> Tensor:
            y = call(x, **options)
            if not y.requires_grad:
                return y
            self.cut = y, y.detach().requires_grad_()
            return self.cut[1]

        return cut_off if block == 0 and self.row.has("make_graphed_callables") else call

    def after_backward(self, run: Training) -> None:
        first, second = run.model.blocks
        second.backward_dw()
        if self.cut:
            self.cut[0].backward(self.cut[1].grad)
        first.backward_dw()


class TorchAutocast(Use):
    pattern = "torch.autocast"

    def build(self, make: Make, device: object, dtype: torch.dtype) -> Block:
        return make(device, torch.float32)

    def wrap_model(self, call: Call, batch: Batch, recipe: Recipe | None) -> Call:
        return inside(partial(amp, self.target, self.row), call)


class Dropout(Use):
    pattern = DROPOUT

    def wrap_model(self, call: Call, batch: Batch, recipe: Recipe | None) -> Call:
        def seeded(x: Tensor) -> Tensor:
            torch.manual_seed(batch.seed)
            return call(x)

        return seeded


def amp(target: Parts, row: Row) -> AbstractContextManager[object]:
    if not row.has("torch.autocast"):
        return nullcontext()
    # A graph's capture needs the cache of cast weights to be off.
    return torch.autocast(target.device.type, torch.bfloat16, cache_enabled=False)


def inside(context: Callable[[], AbstractContextManager[object]], call: Call) -> Call:
    def wrapped(x: Tensor, **options: bool) -> Tensor:
        with context():
            return call(x, **options)

    return wrapped

"""Uses that change what a step feeds to the blocks, and in which order."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor

from te_conformance.workloads.grid.use import Batch, Use

if TYPE_CHECKING:
    from te_conformance.workloads.grid.training import Training


class ChangingSize(Use):
    pattern = "batch_size_changes"

    def batch_size(self, size: int, step: int) -> int:
        return 2 * size if step == 1 else size


class Large(Use):
    pattern = "tokens:2048"

    def batch_size(self, size: int, step: int) -> int:
        return 32 * size


class Flat(Use):
    pattern = "input:2d"

    def lay_out(self, batch: Batch) -> Batch:
        x = batch.x.detach().flatten(0, 1).clone()
        return replace(batch, x=x.requires_grad_(), dy=batch.dy.flatten(0, 1))


class Strided(Use):
    pattern = "input:strided"

    def lay_out(self, batch: Batch) -> Batch:
        given = batch.x.detach(), batch.dy
        x, dy = (t.transpose(0, -1).contiguous().transpose(0, -1) for t in given)
        return replace(batch, x=x.detach().requires_grad_(), dy=dy)


class WithoutGradient(Use):
    pattern = "input_without_grad"

    def lay_out(self, batch: Batch) -> Batch:
        return replace(batch, x=batch.x.detach())


class Microbatches(Use):
    pattern = "microbatches"

    def batches(self, batches: list[Batch], run: Training, step: int) -> list[Batch]:
        return [*batches, run.batch(step, 1)] if step else batches


class Empty(Use):
    pattern = "empty_input"

    def batches(self, batches: list[Batch], run: Training, step: int) -> list[Batch]:
        first = batches[0]
        x, dy = (t.detach()[:0] for t in (first.x, first.dy))
        return [*batches, Batch("", x.requires_grad_(first.x.requires_grad), dy, False, 0)]


class ForwardsFirst(Use):
    pattern = "forwards_first"

    def schedule(self, outputs: Iterable[Tensor]) -> Iterable[Tensor]:
        return list(outputs)

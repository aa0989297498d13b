"""Uses that change how the blocks come to be."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Measure
from te_conformance.workloads.grid.blocks import INITIAL, Block
from te_conformance.workloads.grid.stages import STAGES
from te_conformance.workloads.grid.use import Make, Use

if TYPE_CHECKING:
    from te_conformance.workloads.grid.training import Training


class Moved(Use):
    pattern = "Module.to"

    def build(self, make: Make, device: object, dtype: torch.dtype) -> Block:
        return make("cpu", torch.float32).to(self.target.device, dtype)


class Deferred(Use):
    pattern = "device:meta"

    def build(self, make: Make, device: object, dtype: torch.dtype) -> Block:
        block = make("meta", dtype)
        for part in block.modules():
            getattr(part, "reset_parameters", lambda: None)()
        return block


class Staged(Use):
    pattern = "qkv_format:thd|moe_permute|parallel_cross_entropy"

    def build(self, make: Make, device: object, dtype: torch.dtype) -> Block:
        block = make(device, dtype)
        for name in STAGES.keys() & self.row.names:
            block.module = STAGES[name](self.target, block.module)
        return block


class InitMethod(Use):
    pattern = "init_method"

    def judge_new_model(self, run: Training) -> Iterator[Measure]:
        for _, name, parts in run.model.weights:
            if parts[0].dim() == 2:
                method = list(INITIAL)["fc2_" in name or "proj." in name]
                got = torch.cat([part.detach().float() for part in parts]).bfloat16()
                wanted = torch.full_like(got, INITIAL[method])
                yield equal(f"initial {name}", got, wanted, f"{method} sets it")


class CalledTwice(Use):
    pattern = "called_twice"
    shares_weights = True

    def second_block(self, make: Callable[[], Block], first: Block) -> Block:
        return first


class Copied(Use):
    pattern = "deepcopy"

    def assemble(self, blocks: Any) -> Any:
        return copy.deepcopy(blocks)


class Tied(Use):
    pattern = "tied_weights"
    shares_weights = True

    def assemble(self, blocks: Any) -> Any:
        for sources, slots in zip(*(b.module.slots().values() for b in blocks), strict=True):
            for source, (owner, attribute) in zip(sources, slots, strict=True):
                setattr(owner, attribute, getattr(*source))
        return blocks

"""Uses that change how the blocks come to be."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch

from te_conformance.workloads.grid.blocks import Block
from te_conformance.workloads.grid.stages import STAGES
from te_conformance.workloads.grid.use import Make, Use


class Moved(Use):
    pattern = "Module.to"

    def build(self, make: Make, device: object, dtype: torch.dtype) -> Block:
        return make("cpu", torch.float32).to(self.target.device, dtype)


class Deferred(Use):
    pattern = "device:meta|Module.to_empty"

    def build(self, make: Make, device: object, dtype: torch.dtype) -> Block:
        block = make(torch.device("meta") if self.row.has("device:meta_object") else "meta", dtype)
        if self.row.has("Module.to_empty"):
            block.to_empty(device=self.target.device)
        for part in block.modules():
            getattr(part, "reset_parameters", lambda: None)()
        return block


class Reset(Use):
    pattern = "reset_parameters"

    def build(self, make: Make, device: object, dtype: torch.dtype) -> Block:
        block = make(device, dtype)
        for parameter in block.parameters():
            parameter.detach().copy_(torch.full(parameter.shape, 2.0**-9, device=parameter.device))
        for part in block.modules():
            getattr(part, "reset_parameters", lambda: None)()
        return block


class InsideAutocast(Use):
    pattern = "built_in_autocast"

    def build(self, make: Make, device: object, dtype: torch.dtype) -> Block:
        with self.target.autocast(self.row.precision.recipe):
            return make(device, dtype)


class Assigned(Use):
    pattern = "load_state_dict:assign"

    def build(self, make: Make, device: object, dtype: torch.dtype) -> Block:
        block, source = make(device, dtype), make(device, dtype)
        weights = {name: parameter.detach() for name, parameter in source.named_parameters()}
        block.load_state_dict(weights, strict=False, assign=True)
        return block


class DeviceByName(Use):
    pattern = "device:str"

    def build(self, make: Make, device: object, dtype: torch.dtype) -> Block:
        return make(str(torch.empty(0, device=self.target.device).device), dtype)


class DefaultDtype(Use):
    pattern = "params_dtype:default"

    def build(self, make: Make, device: object, dtype: torch.dtype) -> Block:
        usual = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            return make(device, None)  # type: ignore[arg-type]
        finally:
            torch.set_default_dtype(usual)


class Staged(Use):
    pattern = "qkv_format:thd|moe_permute|parallel_cross_entropy"

    def build(self, make: Make, device: object, dtype: torch.dtype) -> Block:
        block = make(device, dtype)
        for name in STAGES.keys() & self.row.names:
            block.module = STAGES[name](self.target, block.module)
        return block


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

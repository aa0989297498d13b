"""The two blocks of a row of the grid: how they are made, shared, frozen and updated."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Measure
from te_conformance.spec.grid import Row
from te_conformance.targets.base import Parts
from te_conformance.workloads.grid_blocks import INITIAL, Block
from te_conformance.workloads.grid_stages import STAGES, write_with_adam
from te_conformance.workloads.master_weights import write_whole

GAINS = [1.0, 1.5, 0.75]
"""Of the matrices, in each step."""


class Model:
    def __init__(self, target: Parts, row: Row, fp8_parameters: bool) -> None:
        """Resets the target, as a new process would."""
        target.reset()
        self.target, self.row, self.has, self.fp8_parameters = target, row, row.has, fp8_parameters
        first = new_block(target, row, fp8_parameters)
        second = first if row.has("called_twice") else new_block(target, row, fp8_parameters)
        self.blocks: Any = nn.ModuleList([first, second])
        if row.has("deepcopy"):
            self.blocks = copy.deepcopy(self.blocks)
        if row.has("tied_weights"):
            for sources, slots in zip(
                *(b.module.slots().values() for b in self.blocks), strict=True
            ):
                for source, (owner, attribute) in zip(sources, slots, strict=True):
                    setattr(owner, attribute, getattr(*source))
        self._prepare()

    def replace_by_a_copy(self) -> None:
        self.blocks = copy.deepcopy(self.blocks)
        self._prepare()

    def _prepare(self) -> None:
        self.weights: list[tuple[int, str, list[nn.Parameter]]] = [
            (index, name, parts)
            for index in range(1 if self.has("called_twice|tied_weights") else 2)
            for name, parts in self.blocks[index].parts().items()
        ]
        """Each weight or bias once: its block's index, its name and its parts."""
        for index, parameter in ((i, part) for i, _, parts in self.weights for part in parts):
            frozen = "frozen:matrices" if parameter.dim() == 2 else "frozen:vectors"
            if self.has(frozen) or (index == 0 and self.has("frozen:first_block")):
                parameter.requires_grad_(False)
            elif parameter.dim() == 2 and self.has("fuse_wgrad_accumulation*"):
                main_grad = torch.zeros(parameter.shape, device=self.target.device)
                vars(parameter)["main_grad"] = main_grad
                if self.has("fuse_wgrad_accumulation:as_megatron"):
                    narrow = main_grad.to(self.row.precision.dtype)
                    vars(parameter).update(main_grad=narrow, grad_added_to_main_grad=False)

    def judge_initial_values(self) -> Iterator[Measure]:
        for _, name, parts in self.weights:
            if parts[0].dim() == 2:
                method = list(INITIAL)["fc2_" in name or "proj." in name]
                got = torch.cat([part.detach().float() for part in parts]).bfloat16()
                wanted = torch.full_like(got, INITIAL[method])
                yield equal(f"initial {name}", got, wanted, f"{method} sets it")

    def update(self, step: int, seed: int) -> None:
        """Copies new values in, as an optimizer with master weights does.

        Under microbatches each weight keeps its amax: a delayed scale would otherwise move between
        them, and a weight that is cast once would differ from one that is cast for each.
        """
        gain = 1 if self.has("microbatches") else GAINS[step]
        seeds = [seed, seed + (not self.has("equal_weights"))]
        drawn = [block.draw(own) for block, own in zip(self.blocks, seeds, strict=True)]
        for index, name, parts in self.weights:
            values = drawn[index][name].roll(step, 0)
            values = values * gain if values.dim() == 2 else values
            for part, rows in zip(parts, values.split([len(part) for part in parts]), strict=True):
                self._write(part, rows.to(part.device, part.dtype))

    def _write(self, parameter: nn.Parameter, values: Tensor) -> None:
        if self.has("FusedAdam"):
            write_with_adam(self.target, parameter, values.float())
        elif values.dim() == 2 and self.has("cast_master_weights_to_fp8"):
            write_whole(self.target, [parameter], [values])
        elif values.dim() == 2 and self.has("quantized_model_init:raw_update"):
            self.target.overwrite_bytes(parameter, values)
        else:
            fill([parameter], values)

    def take_gradients(self, step: int) -> Iterator[tuple[str, Tensor | Measure]]:
        """Each gradient, or a failed measure in its place.

        Equal weights in both blocks have one name, so that their gradients are added.
        """
        for index, name, parts in (w for w in self.weights if w[2][0].requires_grad):
            key = f"step {step}, grad({0 if self.has('equal_weights') else index}.{name})"
            if any(p.grad is None and getattr(p, "main_grad", None) is None for p in parts):
                subject = f"step {step}, {index}.{name} got no gradient"
                yield key, Measure(subject, 1, "it requires one", high=0)
            else:
                yield key, torch.cat([gradient_of(part, name) for part in parts])
        self.clear_gradients()

    def judge_frozen_parameters(self, step: int) -> Iterator[Measure]:
        for index, name, parts in self.weights:
            if not parts[0].requires_grad and any(part.grad is not None for part in parts):
                subject = f"{index}.{name} is frozen, and got a gradient in step {step}"
                yield Measure(subject, 1, "an optimizer would apply it", high=0)

    def clear_gradients(self) -> None:
        for parameter in (part for _, _, parts in self.weights for part in parts):
            parameter.grad = None
            if (main_grad := getattr(parameter, "main_grad", None)) is not None:
                main_grad.zero_()


def new_block(target: Parts, row: Row, fp8_parameters: bool = False) -> Block:
    dtype = torch.float32 if row.has("torch.autocast") else row.precision.dtype
    if row.has("Module.to"):
        block = Block(target, row, "cpu", torch.float32).to(target.device, dtype)
    else:
        with target.storing(row.precision.recipe if fp8_parameters else None):
            block = Block(target, row, "meta" if row.has("device:meta") else target.device, dtype)
    for name in STAGES.keys() & row.names:
        block.module = STAGES[name](target, block.module)
    if row.has("device:meta"):
        for part in block.modules():
            getattr(part, "reset_parameters", lambda: None)()
    return block


@torch.no_grad()
def fill(parts: list[nn.Parameter], values: Tensor) -> None:
    for part, rows in zip(parts, values.split([len(part) for part in parts]), strict=True):
        part.copy_(rows.to(part.device, part.dtype))


def gradient_of(leaf: Any, name: str) -> Tensor:
    """As Megatron reads it: `.grad` is a placeholder once TE has added to `main_grad`."""
    if getattr(leaf, "main_grad", None) is not None:
        counts = leaf.grad is not None and not getattr(leaf, "grad_added_to_main_grad", False)
        return leaf.main_grad + leaf.grad if counts else leaf.main_grad
    if leaf.grad is None:
        raise AssertionError(f"{name} got no gradient")
    return leaf.grad.dequantize() if hasattr(leaf.grad, "_quantizer") else leaf.grad

"""The two blocks of a row of the grid: their weights and their gradients."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from te_conformance.judge.measure import Measure
from te_conformance.machine import memory
from te_conformance.spec.grid import Row
from te_conformance.targets.base import Parts
from te_conformance.workloads.grid.blocks import Block
from te_conformance.workloads.grid.use import Make, Use

GAINS = [1.0, 1.5, 0.75]
"""The factor on the weight matrices in each step."""


class Model:
    def __init__(self, target: Parts, row: Row, uses: list[Use], resumed: bool = False) -> None:
        """Resets the target, as a new process would."""
        target.reset()
        self.has, self.uses = row.has, uses
        self.fp8_parameters = any(use.quantizes_parameters(resumed) for use in uses)
        make: Callable[[], Block] = partial(new_block, target, row, uses, self.fp8_parameters)
        with memory.poisoned():
            first = make()
            for use in uses:
                make = partial(use.second_block, make, first)
            blocks = nn.ModuleList([first, make()])
        for use in uses:
            blocks = use.assemble(blocks)
        self.adopt(blocks)

    def adopt(self, blocks: Any) -> None:
        self.blocks = blocks
        self.weights: list[tuple[int, str, list[nn.Parameter]]] = [
            (index, name, parts)
            for index in range(1 if any(use.shares_weights for use in self.uses) else 2)
            for name, parts in blocks[index].parts().items()
        ]
        """Each weight or bias once: its block's index, its name and its parts."""
        for index, parameter in ((i, part) for i, _, parts in self.weights for part in parts):
            for use in self.uses:
                use.prepare(parameter, index)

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
        if not any(use.write(parameter, values) for use in self.uses):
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


def new_block(target: Parts, row: Row, uses: list[Use], fp8_parameters: bool = False) -> Block:
    def plainly(device: object, dtype: torch.dtype) -> Block:
        with target.storing(row.precision.recipe if fp8_parameters else None):
            return Block(target, row, device, dtype)

    make: Make = plainly
    for use in uses:
        make = partial(use.build, make)
    return make(target.device, row.precision.dtype)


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

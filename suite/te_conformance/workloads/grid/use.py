"""The hooks by which a use changes how a row's blocks are built and trained."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from te_conformance.judge.measure import Measure
from te_conformance.spec import Recipe
from te_conformance.spec.grid import Row
from te_conformance.targets.base import Parts
from te_conformance.workloads.grid.blocks import Block

if TYPE_CHECKING:
    from te_conformance.workloads.grid.training import Training

STEPS = 3
LAST_STEP = STEPS - 1

Make = Callable[[object, torch.dtype], Block]
"""Takes a device and the parameters' dtype."""
Call = Callable[..., Tensor]


@dataclass(frozen=True)
class Batch:
    name: str
    """Empty if its results are not compared."""
    x: Tensor
    dy: Tensor
    first: bool
    seed: int


class Use:
    """One way of building, calling or training a module. A hook does nothing by default."""

    pattern: str
    """The options of `spec/options.py` that ask for it."""
    recomputations = 0
    """How often it repeats each forward pass."""
    shares_weights = False
    """Whether the second block has no parameters of its own."""

    def __init__(self, target: Parts, row: Row) -> None:
        self.target, self.row = target, row

    def quantizes_parameters(self, resumed: bool) -> bool:
        return False

    def build(self, make: Make, device: object, dtype: torch.dtype) -> Block:
        return make(device, dtype)

    def second_block(self, make: Callable[[], Block], first: Block) -> Block:
        return make()

    def assemble(self, blocks: Any) -> Any:
        return blocks

    def prepare(self, parameter: nn.Parameter, block: int) -> None:
        pass

    def write(self, parameter: nn.Parameter, values: Tensor) -> bool:
        """Gives a parameter its next values, or returns False to leave that to a plain copy."""
        return False

    def before_step(self, run: Training, step: int) -> None:
        pass

    def batch_size(self, size: int, step: int) -> int:
        return size

    def lay_out(self, batch: Batch) -> Batch:
        return batch

    def batches(self, batches: list[Batch], run: Training, step: int) -> list[Batch]:
        return batches

    def schedule(self, outputs: Iterable[Tensor]) -> Iterable[Tensor]:
        """Each microbatch's forward pass runs when its output is taken."""
        return outputs

    def arguments(self, first: bool) -> dict[str, bool]:
        """Further arguments of each block's call, in the `first` microbatch or a later one."""
        return {}

    def wrap_block(self, call: Call, block: int, recipe: Recipe | None) -> Call:
        return call

    def wrap_model(self, call: Call, batch: Batch, recipe: Recipe | None) -> Call:
        return call

    def after_backward(self, run: Training) -> None:
        pass

    def judge_step(self, run: Training, step: int) -> Iterable[Measure]:
        return ()

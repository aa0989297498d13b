"""Trains two blocks for three steps, in the way that a row of the grid says.

New weights and batches are drawn, not computed, so a difference between two runs stays where it
arose.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor

from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Measure
from te_conformance.spec import Recipe
from te_conformance.spec.grid import Row
from te_conformance.spec.options import NORMS
from te_conformance.targets.base import Parts, Work
from te_conformance.workloads.grid.blocks import gaussian, size_of, tokens_of
from te_conformance.workloads.grid.initial_values import judge_initial_values
from te_conformance.workloads.grid.model import Model, gradient_of
from te_conformance.workloads.grid.use import STEPS, Batch, Call
from te_conformance.workloads.grid.uses import uses_of

# With the same magnitude at every step, a stale scale would be as good as a fresh one. Those of a
# step's microbatches are close, so that neither vanishes in their sum.
INPUTS = [[0.5], [2.0, 3.0], [0.7, 0.4]]
GRADIENTS = [[1.0], [0.1, 0.2], [3.0, 1.5]]


@dataclass
class Trace:
    results: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, list[Tensor]] = field(default_factory=dict)
    """Of each parameter in each step, as terms of a sum."""
    absent: dict[str, Measure] = field(default_factory=dict)
    """A failed measure for each of those that a parameter did not get."""
    scales: dict[str, Tensor] = field(default_factory=dict)
    invariants: list[Measure] = field(default_factory=list)
    finished_steps: int = 0

    @property
    def tensors(self) -> dict[str, Tensor]:
        gradients = {name: torch.stack(terms) for name, terms in self.gradients.items()}
        return self.results | gradients | self.scales


class Training:
    def __init__(self, target: Parts, row: Row, seed: int, accumulate: bool = True) -> None:
        """Unless it is to `accumulate` them, it keeps each microbatch's gradients apart."""
        self.target, self.row, self.seed, self.accumulate = target, row, seed, accumulate
        self.has, self.recipe, self.trace = row.has, row.precision.recipe, Trace()
        self.uses = uses_of(target, row)
        self.model = Model(target, row, self.uses)

    def run(self) -> Trace:
        self.trace.invariants += judge_initial_values(self.row, self.model.blocks[0])
        for step in range(STEPS):
            self.model.update(step, self.seed)
            for use in self.uses:
                use.before_step(self, step)
            self.step(step)
            self.trace.finished_steps += 1
        return self.trace

    def restart(self) -> None:
        self.model = Model(self.target, self.row, self.uses, resumed=True)

    def step(self, step: int) -> None:
        batches = [self.batch(step, 0)]
        for use in self.uses:
            batches = use.batches(batches, self, step)
        self.model.clear_gradients()

        given = {f"{b.name} {n}": t for b in batches for n, t in (("input", b.x), ("dy", b.dy))}
        before = {name: tensor.detach().clone() for name, tensor in given.items()}
        matrices = [parts[0] for _, _, parts in self.model.weights if parts[0].dim() == 2]
        with self.target.counting([] if self.model.fp8_parameters else matrices) as work:
            self.passes(step, batches)

        checks = self.trace.invariants
        checks += [equal(name, given[name], before[name], "TE only reads it") for name in given]
        checks += self.judge_work(step, work, len(batches))
        checks += [m for use in self.uses for m in use.judge_step(self, step)]
        for operand, state in self.target.scaling_state(self.model.blocks).items():
            for part, tensor in vars(state).items():
                self.trace.scales[f"{operand} {part} after step {step}"] = tensor.clone()

    def batch(self, step: int, index: int) -> Batch:
        size = reduce(lambda size, use: use.batch_size(size, step), self.uses, 2)
        seed = self.seed + 10 * step + 2 * index
        shape = (*tokens_of(self.row, size), size_of(self.row).width)
        x, dy = (
            (gaussian(shape, seed + i) * scales[step][index]).to(
                self.target.device, self.row.precision.dtype
            )
            for i, scales in enumerate([INPUTS, GRADIENTS])
        )
        batch = Batch(f"step {step}, microbatch {index}", x.requires_grad_(), dy, index == 0, seed)
        return reduce(lambda batch, use: use.lay_out(batch), self.uses, batch)

    def passes(self, step: int, batches: list[Batch]) -> None:
        outputs: Iterable[Tensor] = (self.forward(batch, self.recipe) for batch in batches)
        for use in self.uses:
            outputs = use.schedule(outputs)
        for batch, y in zip(batches, outputs, strict=True):
            if batch.name:
                self.trace.results[f"{batch.name}, output"] = y.detach().flatten(0, -2).clone()
            self.backward(batch, y)
            if batch.name and batch.x.requires_grad:
                gradient = gradient_of(batch.x, f"{batch.name}, the input")
                self.trace.results[f"{batch.name}, grad(input)"] = gradient.flatten(0, -2).clone()
            if not self.accumulate or batch is batches[-1]:
                self.trace.invariants += self.model.judge_frozen_parameters(step)
                for name, taken in self.model.take_gradients(step):
                    if isinstance(taken, Measure):
                        self.trace.absent[name] = taken
                    else:
                        self.trace.gradients.setdefault(name, []).append(taken)

    def forward(self, batch: Batch, recipe: Recipe | None) -> Tensor:
        options = {name: v for use in self.uses for name, v in use.arguments(batch.first).items()}

        def through_blocks(x: Tensor) -> Tensor:
            with nullcontext() if self.has("autocast:per_block") else self.target.autocast(recipe):
                for index, call in enumerate(self.model.blocks):
                    for use in self.uses:
                        call = use.wrap_block(call, index, recipe)
                    x = call(x, **options)
            return x

        model: Call = through_blocks
        for use in self.uses:
            model = use.wrap_model(model, batch, recipe)
        return model(batch.x)

    def backward(self, batch: Batch, y: Tensor) -> None:
        if not y.requires_grad:
            raise AssertionError("the output is cut off from the graph, so nothing gets a gradient")
        if y.dtype != batch.x.dtype:
            raise AssertionError(f"the output is {y.dtype}, and the input {batch.x.dtype}")
        y.backward(batch.dy)
        for use in self.uses:
            use.after_backward(self)

    def discarded_pass(self, recipe: Recipe | None) -> None:
        batch = self.batch(1, 0)
        self.backward(batch, self.forward(batch, recipe))

    def judge_work(self, step: int, work: Work, passes: int) -> list[Measure]:
        if self.recipe is None or self.row.module in NORMS:
            return []
        forwards = 1 + sum(use.recomputations for use in self.uses)
        matrices = sum(
            ps[0].dim() == 2 for block in self.model.blocks for ps in block.parts().values()
        )
        allowed = forwards * (1 if self.has("is_first_microbatch") else passes)
        allowed += passes * self.has("LayerNormMLP.checkpoint")  # Its own recompute has no cache.
        why = "a forward pass casts each weight once, and not at all if it is cached"
        casts = Measure(
            f"step {step}, casts of a weight", work.weight_casts / matrices, why, high=allowed
        )
        why = "amax is reduced over the ranks, and scales are updated, once in each direction"
        return [casts] + [
            Measure(f"step {step}, {direction} scale updates a pass", count / passes, why, 1, 1, 1)
            for direction, count in work.scale_updates.items()
            if self.row.recipe == "delayed"
        ]

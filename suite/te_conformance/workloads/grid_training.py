"""Trains two blocks for three steps, in the way that a row of the grid says.

New weights and batches are drawn, not computed, so a difference between two runs stays where it
arose.
"""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Measure
from te_conformance.spec import CURRENT, DELAYED, Recipe
from te_conformance.spec.grid import Row
from te_conformance.spec.options import DROPOUT, NORMS
from te_conformance.targets.base import Parts, Work
from te_conformance.workloads.grid_blocks import Block, gaussian, size_of, tokens_of
from te_conformance.workloads.grid_model import Model, gradient_of

STEPS = 3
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


@dataclass(frozen=True)
class Batch:
    name: str
    x: Tensor
    dy: Tensor
    first: bool
    seed: int


class Training:
    def __init__(self, target: Parts, row: Row, seed: int, accumulate: bool = True) -> None:
        """Unless it is to `accumulate` them, it keeps each microbatch's gradients apart."""
        self.target, self.row, self.seed, self.accumulate = target, row, seed, accumulate
        self.has, self.recipe, self.trace = row.has, row.precision.recipe, Trace()
        self.model = Model(target, row, self.has("quantized_model_init|*:raw_update"))
        # Graphs share their memory, so they must be replayed in the order of their capture: each
        # block's weight gradient straight after its backward pass.
        self.by_block = self.has("make_graphed_callables") and self.has("delay_wgrad_compute")
        self.cut: tuple[Tensor, Tensor] | None = None
        """The first block's output, and the leaf that the second block got in its place."""

    def run(self) -> Trace:
        if self.has("init_method"):
            self.trace.invariants += self.model.judge_initial_values()
        for step in range(STEPS):
            self.model.update(step, self.seed)
            if step == 0:
                self.capture()
            elif step == STEPS - 1 and self.has("resume*"):
                self.resume()
            elif step == STEPS - 1 and self.has("deepcopy:after_training"):
                self.model.replace_by_a_copy()
            self.step(step)
            self.trace.finished_steps += 1
        return self.trace

    def resume(self) -> None:
        file = io.BytesIO()
        torch.save(self.model.blocks.state_dict(), file)
        self.model = Model(self.target, self.row, self.has("quantized_model_init*"))
        if self.has("resume:into_a_used_model"):
            self.discarded_pass(self.recipe)
        state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        self.target.restore(self.model.blocks, state)
        self.capture()

    def capture(self) -> None:
        if self.has("make_graphed_callables"):
            samples = [self.batch(0, 0).x, self.batch(0, 0).x.requires_grad_()]
            cached = self.has("is_first_microbatch")
            with amp(self.target, self.row):
                self.target.graphed(list(self.model.blocks), samples, self.recipe, cached)

    def step(self, step: int) -> None:
        count = len(INPUTS[step]) if self.has("microbatches") else 1
        batches = [self.batch(step, index) for index in range(count)]
        if self.has("empty_input"):
            x, dy = (t.detach()[:0] for t in (batches[0].x, batches[0].dy))
            batches.append(Batch("", x.requires_grad_(batches[0].x.requires_grad), dy, False, 0))
        if self.has("another_recipe") and (step == 0 or self.row.recipe != "delayed"):
            self.discarded_pass((DELAYED if self.row.recipe == "current" else CURRENT).recipe)
        evaluated = self.evaluate(step)
        self.model.clear_gradients()

        given = {f"{b.name} {n}": t for b in batches for n, t in (("input", b.x), ("dy", b.dy))}
        before = {name: tensor.detach().clone() for name, tensor in given.items()}
        matrices = [parts[0] for _, _, parts in self.model.weights if parts[0].dim() == 2]
        with self.target.counting([] if self.model.fp8_parameters else matrices) as work:
            self.passes(step, batches)

        checks = self.trace.invariants
        checks += [equal(name, given[name], before[name], "TE only reads it") for name in given]
        checks += self.judge_work(step, work, len(batches))
        if evaluated is not None and not self.has(DROPOUT):
            trained = self.trace.results[f"{batches[0].name}, output"]
            why = "without dropout, evaluation computes what training does"
            checks.append(equal(f"step {step}, evaluation's output", evaluated, trained, why))
        for operand, state in self.target.scaling_state(self.model.blocks).items():
            for part, tensor in vars(state).items():
                self.trace.scales[f"{operand} {part} after step {step}"] = tensor.clone()

    def batch(self, step: int, index: int) -> Batch:
        size = 2 * (1 + (step == 1 and self.has("batch_size_changes")))
        size *= 32 if self.has("tokens:2048") else 1
        seed = self.seed + 10 * step + 2 * index
        shape = (*tokens_of(self.row, size), size_of(self.row).width)
        x, dy = (
            (gaussian(shape, seed + i) * scales[step][index]).to(
                self.target.device, self.row.precision.dtype
            )
            for i, scales in enumerate([INPUTS, GRADIENTS])
        )
        if self.has("input:2d"):
            x, dy = x.flatten(0, 1).clone(), dy.flatten(0, 1)
        if self.has("input:strided"):
            x, dy = (t.transpose(0, -1).contiguous().transpose(0, -1) for t in (x, dy))
        x = x.detach().requires_grad_(not self.has("input_without_grad"))
        return Batch(f"step {step}, microbatch {index}", x, dy, index == 0, seed)

    def passes(self, step: int, batches: list[Batch]) -> None:
        outputs: Any = (self.forward(batch, self.recipe) for batch in batches)
        outputs = list(outputs) if self.has("forwards_first") else outputs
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
        if self.has(DROPOUT):
            torch.manual_seed(batch.seed)
        options = {"is_first_microbatch": batch.first} if self.has("is_first_microbatch") else {}
        options |= {"idle_group": batch.first} if self.has("idle_expert") else {}
        regions: list[Any] = [partial(self.target.autocast, recipe), nullcontext]
        outer, inner = reversed(regions) if self.has("autocast:per_block") else regions

        def through_blocks(x: Tensor) -> Tensor:
            offloading, release = self.offloading()
            with outer():
                for block in self.model.blocks:
                    with inner(), offloading:
                        x = self.call(block, x, options)
                    x = release(x)
                    if self.by_block and block is self.model.blocks[0] and x.requires_grad:
                        self.cut = x, x.detach().requires_grad_()
                        x = self.cut[1]
            return x

        with amp(self.target, self.row):
            if self.has("checkpoint:around_autocast"):
                return self.checkpoint(through_blocks, batch.x)
            return through_blocks(batch.x)

    def call(self, block: Block, x: Tensor, options: dict[str, bool]) -> Tensor:
        if self.has("checkpoint"):
            return self.checkpoint(block, x, **options)
        if self.has("checkpoint:keywords"):
            return self.checkpoint(block, x=x, **options)
        if self.has("checkpoint:nested"):
            return self.checkpoint(partial(self.checkpoint, block, **options), x)
        return block(x, **options)

    def checkpoint(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        reentrant = not self.has("use_reentrant:False")
        return self.target.checkpoint(function, *args, use_reentrant=reentrant, **kwargs)

    def offloading(self) -> tuple[AbstractContextManager[object], Callable[[Tensor], Tensor]]:
        if self.has("get_cpu_offload_context") and torch.is_grad_enabled():
            return self.target.offloading(len(self.model.blocks))
        return nullcontext(), lambda x: x

    def backward(self, batch: Batch, y: Tensor) -> None:
        if not y.requires_grad:
            raise AssertionError("the output is cut off from the graph, so nothing gets a gradient")
        if y.dtype != batch.x.dtype:
            raise AssertionError(f"the output is {y.dtype}, and the input {batch.x.dtype}")
        y.backward(batch.dy)
        if self.has("delay_wgrad_compute"):
            first, second = self.model.blocks
            second.backward_dw()
            if self.cut:
                self.cut[0].backward(self.cut[1].grad)
            first.backward_dw()

    def discarded_pass(self, recipe: Recipe | None) -> None:
        batch = self.batch(1, 0)
        self.backward(batch, self.forward(batch, recipe))

    def evaluate(self, step: int) -> Tensor | None:
        """On the batch that comes next, so that the amax that it leaves changes nothing."""
        if not self.has("no_grad*|inference_mode") or (step == 0 and self.has("*:after_training")):
            return None
        batch, quantized = self.batch(step, 0), not self.has("no_grad:unquantized")
        self.model.blocks.eval()
        with torch.inference_mode() if self.has("inference_mode") else torch.no_grad():
            y = self.forward(batch, self.recipe if quantized else None)
        self.model.blocks.train()
        return y.flatten(0, -2) if quantized else None

    def judge_work(self, step: int, work: Work, passes: int) -> list[Measure]:
        if self.recipe is None or self.row.module in NORMS:
            return []
        forwards = 1 + self.has("checkpoint|checkpoint:*") + self.has("checkpoint:nested")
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


def amp(target: Parts, row: Row) -> AbstractContextManager[object]:
    if not row.has("torch.autocast"):
        return nullcontext()
    # A graph's capture needs the cache of cast weights to be off.
    return torch.autocast(target.device.type, torch.bfloat16, cache_enabled=False)

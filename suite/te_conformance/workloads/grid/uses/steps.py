"""Uses that do something between the steps of training."""

from __future__ import annotations

import copy
import io
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Measure
from te_conformance.spec import CURRENT, DELAYED, Recipe
from te_conformance.spec.options import DROPOUT
from te_conformance.workloads.grid.use import LAST_STEP, Batch, Call, Use
from te_conformance.workloads.grid.uses.calling import amp

if TYPE_CHECKING:
    from te_conformance.workloads.grid.training import Training


class Resume(Use):
    pattern = "resume*"

    def before_step(self, run: Training, step: int) -> None:
        if step != LAST_STEP:
            return
        file = io.BytesIO()
        torch.save(run.model.blocks.state_dict(), file)
        run.restart()
        if self.row.has("resume:into_a_used_model"):
            run.discarded_pass(run.recipe)
        state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        self.target.restore(run.model.blocks, state)


class CopiedAfterTraining(Use):
    pattern = "deepcopy:after_training"

    def before_step(self, run: Training, step: int) -> None:
        if step == LAST_STEP:
            run.model.adopt(copy.deepcopy(run.model.blocks))


class InEvalMode(Use):
    pattern = "Module.eval"

    def before_step(self, run: Training, step: int) -> None:
        run.model.blocks.train(step == 1)


class Thawed(Use):
    pattern = "Module.requires_grad_"

    def before_step(self, run: Training, step: int) -> None:
        run.model.blocks.requires_grad_(False)
        run.discarded_pass(run.recipe)
        run.model.blocks.requires_grad_(True)


class CastToItsOwnDtype(Use):
    """Megatron does that to the whole model, also with FP8 parameters."""

    pattern = "Module.bfloat16"

    def before_step(self, run: Training, step: int) -> None:
        run.model.adopt(run.model.blocks.to(self.target.device).bfloat16())


class ParkedOnTheHost(Use):
    pattern = "Module.cpu"

    def before_step(self, run: Training, step: int) -> None:
        run.model.adopt(run.model.blocks.cpu().to(self.target.device))


class Hooked(Use):
    pattern = "Module.hooks"

    def before_step(self, run: Training, step: int) -> None:
        for part in run.model.blocks.modules() if step == 1 else ():
            part.register_forward_pre_hook(lambda *_: None)
            part.register_forward_hook(lambda *_: None)
            part.register_full_backward_hook(lambda *_: None)


class PipelinedGraphs(Use):
    pattern = "_order"

    def before_step(self, run: Training, step: int) -> None:
        if step == 0:
            samples = [run.batch(0, 0).x.requires_grad_() for _ in range(4)]
            blocks, cached = list(run.model.blocks), self.row.has("is_first_microbatch")
            self.graphs = self.target.pipelined(blocks, samples, run.recipe, cached)

    def wrap_model(self, call: Call, batch: Batch, recipe: Recipe | None) -> Call:
        self.first = batch.first
        return call

    def wrap_block(self, call: Call, block: int, recipe: Recipe | None) -> Call:
        graph = self.graphs[block if self.first else 2 + block]
        return lambda x, **options: graph(x=x, **options)


class Graphs(Use):
    pattern = "make_graphed_callables"

    def before_step(self, run: Training, step: int) -> None:
        if self.row.has("_order"):
            return
        if step == 0 or (step == LAST_STEP and self.row.has("resume*")):
            samples = [run.batch(0, 0).x, run.batch(0, 0).x.requires_grad_()]
            cached = self.row.has("is_first_microbatch")
            with amp(self.target, self.row):
                self.target.graphed(list(run.model.blocks), samples, run.recipe, cached)


class AnotherRecipe(Use):
    pattern = "another_recipe"

    def before_step(self, run: Training, step: int) -> None:
        if step == 0 or self.row.recipe != "delayed":
            run.discarded_pass((DELAYED if self.row.recipe == "current" else CURRENT).recipe)


class Evaluation(Use):
    """Evaluates the batch that comes next, so that the amax that it leaves changes nothing."""

    pattern = "no_grad*|inference_mode"

    output: Tensor | None = None

    def before_step(self, run: Training, step: int) -> None:
        if step == 0 and self.row.has("*:after_training"):
            return
        batch, quantized = run.batch(step, 0), not self.row.has("no_grad:unquantized")
        run.model.blocks.eval()
        with torch.inference_mode() if self.row.has("inference_mode") else torch.no_grad():
            y = run.forward(batch, run.recipe if quantized else None)
        run.model.blocks.train()
        self.output = y.flatten(0, -2) if quantized else None

    def judge_step(self, run: Training, step: int) -> Iterator[Measure]:
        if self.output is not None and not self.row.has(DROPOUT):
            trained = run.trace.results[f"step {step}, microbatch 0, output"]
            why = "without dropout, evaluation computes what training does"
            yield equal(f"step {step}, evaluation's output", self.output, trained, why)

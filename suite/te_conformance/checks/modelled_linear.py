"""A target's Linear, run in lockstep with the reference model of delayed scaling."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Measure
from te_conformance.judge.modules import judge_fp8_linear, linear_products
from te_conformance.reference import scaling
from te_conformance.reference.formats import FORMATS
from te_conformance.spec import OPERANDS, Linear, Operand, Recipe
from te_conformance.targets.base import Target

TOKENS, SPEC = 32, Linear(48, 64, bias="off")


def with_amax(amax: float, shape: tuple[int, int], generator: torch.Generator) -> Tensor:
    values = torch.rand(shape, generator=generator, dtype=torch.float64) * 2 - 1
    values[3, 5] = -1
    return (values * amax).float()


class ModelledLinear:
    def __init__(self, target: Target, recipe: Recipe, seed: int) -> None:
        self.target, self.recipe = target, recipe
        self.generator = torch.Generator().manual_seed(seed)
        self.module = target.build(SPEC, {"weight": self._draw(SPEC.out, SPEC.width, 0.1)})
        self.weight = self.module.get_parameter("weight")
        self.model = {
            operand: scaling.DelayedScale(
                FORMATS[recipe.format_of(operand)], recipe.margin, recipe.history, recipe.amax_algo
            )
            for operand in OPERANDS
        }

    def scale_weight(self, factor: float) -> None:
        with torch.no_grad():
            self.weight.mul_(factor)

    def step_at(self, amax: float) -> list[Measure]:
        """Trains on an input and a gradient with exactly this amax, and judges only the state."""
        x, dy = (
            with_amax(amax, (TOKENS, width), self.generator).to(self.target.device)
            for width in (SPEC.width, SPEC.out)
        )
        with self.target.autocast(self.recipe):
            output = self.module(x.requires_grad_())
        output.backward(dy)
        self._advance({"input": x.detach(), "weight": self.weight, "gradient": dy}, backward=True)
        return self._judge_state(has_run=True)

    @staticmethod
    def step(
        layers: Sequence["ModelledLinear"], which: Sequence[int], x: float, dy: float | None
    ) -> list[Measure]:
        """Runs some layers in one FP8 region at these magnitudes, and judges all of them."""
        target, recipe = layers[0].target, layers[0].recipe
        running = [layers[index] for index in which]
        inputs = [layer._draw(TOKENS, SPEC.width, x).requires_grad_() for layer in running]
        with target.autocast(recipe):
            outputs = [layer.module(i) for layer, i in zip(running, inputs, strict=True)]
        seen: dict[ModelledLinear, dict[Operand, Tensor]] = {
            layer: {"input": i, "weight": layer.weight}
            for layer, i in zip(running, inputs, strict=True)
        }
        measures = []
        if dy is not None:
            gradients = [layer._draw(TOKENS, SPEC.out, dy) for layer in running]
            torch.autograd.backward(outputs, gradients)
            for layer, output, gradient in zip(running, outputs, gradients, strict=True):
                seen[layer]["gradient"] = gradient
                measures += layer._judge_results(output, seen[layer])
        for layer in layers:
            layer._advance(seen.get(layer, {}), backward=dy is not None)
            measures += layer._judge_state(has_run=layer in seen)
        return measures

    def _draw(self, rows: int, columns: int, magnitude: float) -> Tensor:
        values = torch.randn(rows, columns, generator=self.generator)
        if math.isinf(magnitude):
            values[3, 5] = magnitude
            magnitude = 1
        return (values * magnitude).to(self.target.device)

    def _judge_results(self, output: Tensor, seen: dict[Operand, Tensor]) -> list[Measure]:
        """Checks that the GEMMs actually used the expected scales."""
        operands: dict[str, Tensor] = {
            operand: scaling.quantize(seen[operand].detach().cpu(), model.format, model.scale)
            for operand, model in self.model.items()
        }
        dx, dweight, self.weight.grad = seen["input"].grad, self.weight.grad, None
        assert dx is not None
        assert dweight is not None
        got = {"output": output.detach(), "grad(input)": dx, "grad(weight)": dweight}
        return judge_fp8_linear(got, linear_products(operands), gaussian=False)

    def _advance(self, seen: dict[Operand, Tensor], backward: bool) -> None:
        for operand, model in self.model.items():
            if backward or operand != "gradient":
                amax = scaling.amax(seen[operand]) if operand in seen else 0.0
                model.observe(amax, keep_zero=self.target.rolls_zero_amax)

    def _judge_state(self, has_run: bool) -> list[Measure]:
        states = self.target.scaling_state(self.module)
        why = f"delayed scaling is exact in FP32 ({self.recipe!r})"
        measures = []
        for operand, model in self.model.items():
            if operand in states:
                state = states[operand]
                measures += [
                    equal(f"{operand} history", state.history, torch.tensor(model.history), why),
                    equal(f"{operand} scale", state.scale, torch.tensor(model.scale), why),
                ]
            elif has_run and operand != "gradient":
                raise AssertionError(f"the {operand} has no scaling state: FP8 did not run")
        return measures

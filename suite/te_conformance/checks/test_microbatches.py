"""Gradient accumulation and weight caching are correct, in any microbatch order."""

import pytest
import torch
from torch import Tensor, nn

from te_conformance.checks.marks import uses
from te_conformance.judge.exactly import all_equal
from te_conformance.judge.gemm import Product, judge_gemm
from te_conformance.judge.measure import Expectations
from te_conformance.judge.modules import judge_fp8_linear, linear_products
from te_conformance.reference import scaling
from te_conformance.reference.formats import FORMATS
from te_conformance.spec import BF16, CURRENT, DELAYED, OPERANDS, Linear, Precision
from te_conformance.targets.base import TeOptions
from te_conformance.workloads.modules import problems
from te_conformance.workloads.modules.network import (
    MAGNITUDES,
    NetworkBuilder,
    Trace,
)
from te_conformance.workloads.modules.problems import Data, Problem

pytestmark = [pytest.mark.state, pytest.mark.fp8, uses(Linear)]

LINEAR = Linear(96, 64, bias="off")


@pytest.mark.parametrize("precision", [BF16, DELAYED, CURRENT])
def test_accumulated_gradients_are_the_sum_of_the_separate_ones(
    new_network: NetworkBuilder, precision: Precision, expect: Expectations
) -> None:
    separate, total = new_network(), Trace()
    for index in range(3):
        separate.model.zero_grad()
        separate.run(index)
        total = {name: total.get(name, 0) + g for name, g in separate.gradients().items()}
    together = new_network()
    for index in range(3):
        together.run(index)
    expect(*all_equal(together.gradients(), total, "both add the same tensors in the same order"))


@pytest.mark.parametrize("precision", [DELAYED, CURRENT])
def test_a_later_forward_pass_does_not_reach_an_earlier_backward_pass(
    new_network: NetworkBuilder, precision: Precision, expect: Expectations
) -> None:
    def first_of(forwards: list[int]) -> Trace:
        network = new_network()
        network.step(0)
        batches = [network.batch(index) for index in forwards]
        outputs = [network.forward(batch.x) for batch in batches]
        return network.backward(batches[0], outputs[0]) | network.gradients()

    why = "a backward pass uses the operands and scales that its own forward pass saved"
    expect(*all_equal(first_of([2, 6, 3]), first_of([2]), why))


@pytest.mark.te
@pytest.mark.parametrize("precision", [DELAYED])
def test_a_cached_weight_keeps_the_scale_that_it_was_cast_with(
    target: TeOptions, precision: Precision, seed: int, expect: Expectations
) -> None:
    module = target.build(LINEAR, microbatch(precision, seed, 0).weights)
    for index, first in enumerate([True, False, False] * 3):
        problem = microbatch(precision, seed, index)
        if first:
            module.get_parameter("weight").data.copy_(problem.weights["weight"] * 1.5**index)
        operands = operands_of(target, module, problem, precision)
        if first:
            cached = {"weight": operands["weight"]}
        got = problem.run(target, module, precision.recipe, is_first_microbatch=first)
        expect(*judge_fp8_linear(got, linear_products(operands | cached), gaussian=False))


@pytest.mark.te
@pytest.mark.parametrize("precision", [DELAYED, CURRENT])
def test_fused_accumulation_adds_into_main_grad_in_fp32(
    target: TeOptions, precision: Precision, seed: int, expect: Expectations
) -> None:
    weights = microbatch(precision, seed, 0).weights
    module = target.build(LINEAR, weights, fuse_wgrad_accumulation=True)
    main_grad = torch.zeros(LINEAR.out, LINEAR.width, device=target.device)
    vars(module.get_parameter("weight"))["main_grad"] = main_grad
    seen = []
    for index in range(4):
        problem = microbatch(precision, seed, index, same_magnitude=True)
        seen.append(operands_of(target, module, problem, precision))
        with target.autocast(precision.recipe):
            y = module(problem.x.to(target.device), is_first_microbatch=index == 0)
        y.backward(problem.dy.to(target.device))
    x, dy = (torch.cat([operands[name] for operands in seen]) for name in ("input", "gradient"))
    expect(*judge_gemm("main_grad", main_grad, Product.of(dy.T, x.T), fast=False))


def microbatch(
    precision: Precision, seed: int, index: int, same_magnitude: bool = False
) -> Problem:
    magnitude = 1 if same_magnitude else MAGNITUDES[index % len(MAGNITUDES)]
    return problems.draw(LINEAR, precision.dtype, (64,), Data(input=magnitude), seed + index)


def operands_of(
    target: TeOptions, module: nn.Module, problem: Problem, precision: Precision
) -> dict[str, Tensor]:
    """Quantized with the scales that the module is about to use. Other checks judge those."""
    recipe, states = precision.recipe, target.scaling_state(module)
    assert recipe
    tensors = (problem.x, module.get_parameter("weight").detach().cpu(), problem.dy)
    operands: dict[str, Tensor] = {}
    for operand, x in zip(OPERANDS, tensors, strict=True):
        format = FORMATS[recipe.format_of(operand)]
        if recipe.scaling == "current":
            scale = scaling.scale_for(scaling.amax(x), format)
        else:
            scale = states[operand].scale.item() if states else 1.0
        operands[operand] = scaling.quantize(x, format, scale)
    return operands

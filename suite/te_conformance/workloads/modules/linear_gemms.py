"""A Linear's three GEMMs against float64, whole or on a sample of their outputs.

A sample has one element of every aligned tile of `stride` x `stride`.
"""

from dataclasses import replace

import torch
from torch import Tensor

from te_conformance.judge.gemm import Product
from te_conformance.judge.measure import Measure
from te_conformance.judge.modules import judge_fp8_linear
from te_conformance.judge.statistically import judge_tensor
from te_conformance.reference import blocks
from te_conformance.reference.arithmetic import Ideal
from te_conformance.spec import Operand, Precision
from te_conformance.workloads.modules.problems import Problem, Results

# The reference makes a dozen float64 copies of what it quantizes at once.
ELEMENTS_AT_ONCE = 2**23

# Each result is a @ b.T. For a and b: the operand, and whether it is the column-wise copy.
_GEMMS: dict[str, list[tuple[Operand, bool]]] = {
    "output": [("input", False), ("weight", False)],
    "grad(input)": [("gradient", False), ("weight", True)],
    "grad(weight)": [("gradient", True), ("input", True)],
}


def judge_each_element(
    problem: Problem, got: Results, precision: Precision, stride: int = 1
) -> list[Measure]:
    products, bias = _products(problem, precision, stride), problem.weights.get("bias")
    return judge_fp8_linear(got, products, bias) + _judge_bias_gradient(problem, got)


def judge_statistically(
    problem: Problem, got: Results, precision: Precision, stride: int
) -> list[Measure]:
    """For recipes with stochastic rounding, whose quantized operands cannot be reproduced."""
    unquantized = _products(problem, precision.unquantized, stride)
    measures = _judge_bias_gradient(problem, got)
    for name, ideal in _products(problem, precision, stride).items():
        biased = name == "output" and "bias" in problem.weights
        bias = problem.weights["bias"][ideal.columns] if biased else 0
        references = unquantized[name].exact + bias, ideal.exact + bias
        measures += judge_tensor(name, ideal.sample_of(got[name]), *references, quantized=True)
    return measures


def _products(problem: Problem, precision: Precision, stride: int) -> dict[str, Product]:
    tensors = {"input": problem.x, "weight": problem.weights["weight"], "gradient": problem.dy}
    ideal = Ideal(precision)

    def side(operand: Operand, columnwise: bool) -> tuple[Tensor, Tensor, int]:
        matrix, recipe = tensors[operand].flatten(0, -2), precision.recipe
        if columnwise and recipe and blocks.is_mixed(recipe, operand):
            strips = matrix.split(max(1, ELEMENTS_AT_ONCE // len(matrix)), 1)
            matrix = torch.cat([blocks.transposed(strip, recipe, operand) for strip in strips])
        elif columnwise:
            matrix = matrix.T
        chosen = _sample(len(matrix), stride)
        if recipe is None:
            return matrix[chosen].double(), chosen, len(matrix)
        parts = chosen.split(max(1, ELEMENTS_AT_ONCE // matrix.shape[1]))
        return torch.cat([ideal.quantize(operand, matrix, p) for p in parts]), chosen, len(matrix)

    def product(name: str) -> Product:
        (a, rows, m), (b, columns, n) = (side(*operand) for operand in _GEMMS[name])
        return replace(Product.of(a, b), shape=(m, n), rows=rows, columns=columns)

    kept_as = f"every {stride}, {'quantized' if precision.recipe else 'exact'}"
    return problem.once(kept_as, precision, lambda: {n: product(n) for n in _GEMMS})


def sample_of(matrix: Tensor, stride: int) -> Tensor:
    rows, columns = (_sample(size, stride).to(matrix.device) for size in matrix.shape)
    return matrix[rows][:, columns]


def _sample(size: int, stride: int) -> Tensor:
    """One index per tile, at a varying offset so that every position in a tile is covered."""
    tile = torch.arange(-(-size // stride))
    return (tile * stride + (tile + tile // stride) % stride).clamp(max=size - 1)


def _judge_bias_gradient(problem: Problem, got: Results) -> list[Measure]:
    if "bias" not in problem.weights:
        return []
    exact = problem.dy.flatten(0, -2).sum(0, dtype=torch.float64)
    return judge_tensor("grad(bias)", got["grad(bias)"], exact, exact.to(problem.dy.dtype))

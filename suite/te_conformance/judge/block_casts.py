"""Compares the row-wise and column-wise copies of a block-scaled matrix with their source."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Measure
from te_conformance.judge.statistically import SIGMAS
from te_conformance.reference import blocks
from te_conformance.reference.formats import E2M1, E4M3
from te_conformance.spec import Operand, Recipe

# NVFP4's scales are not powers of two, so quantization involves up to eight FP32 roundings. TE
# releases order them differently, which changes how ties round.
FP32_ROUNDINGS = 8 * 2.0**-24
# The Hadamard transform is summed in FP32 and rounded to BF16, so a tie may move a value by one
# BF16 step, and likewise the tensor's amax.
TWO_BF16_STEPS = 2 * 2.0**-7


def judge_block_cast(
    x: Tensor, copies: Sequence[tuple[Tensor, Tensor]], recipe: Recipe, operand: Operand
) -> list[Measure]:
    """`copies` holds (elements, scales) of the row-wise copy, then of the column-wise one."""
    sources = {"row-wise copy": x, "column-wise copy": blocks.transposed(x, recipe, operand)}
    measures = []
    for (name, source), (elements, scales) in zip(sources.items(), copies, strict=False):
        if recipe.scaling == "nvfp4":
            mixed = source is not x and blocks.is_mixed(recipe, operand)
            slack = TWO_BF16_STEPS if mixed else FP32_ROUNDINGS
            measures += _nvfp4(name, elements, scales, source, operand, slack)
        else:
            measures += _exactly(name, elements, scales, blocks.quantize(source, recipe, operand))
    return measures


def _exactly(name: str, elements: Tensor, scales: Tensor, wanted: blocks.Blocks) -> list[Measure]:
    why = "each block's scale is the smallest power of two that keeps its maximum within E4M3"
    return [
        equal(f"{name}, scales", scales, wanted.scales, why),
        equal(f"{name}, elements", elements, wanted.elements, "nearest even", wanted.scaled),
    ]


def _nvfp4(
    name: str, elements: Tensor, scales: Tensor, x: Tensor, operand: Operand, slack: float
) -> list[Measure]:
    """Checks the scales, then checks the elements given the scales that the target chose."""
    x = x.double()
    unit = x.abs().max() / (E4M3.max * E2M1.max)
    needed = blocks.block_amax(x, 16 if operand == "weight" else 1, 16) / E2M1.max / unit
    scaled = _scaled(x, scales)
    far_scales = ~((scales / unit - needed).abs() <= E4M3.spacing(needed) / 2 + slack * needed)
    reach = E2M1.spacing(scaled) * (1 if operand == "gradient" else 0.5)
    far_elements = ~((elements - scaled).abs() <= reach + slack * scaled.abs().clamp(min=1))
    nearest = "a block's scale is the E4M3 value nearest to its maximum over 6"
    neighbour = "an element is the nearest E2M1 value; a gradient's is either neighbour"
    return [
        _none_of(f"{name}, elements under a wrong scale", far_scales, nearest),
        _none_of(f"{name}, wrongly rounded elements", far_elements, neighbour),
    ]


def judge_stochastic_rounding(
    elements: Tensor, again: Tensor, scales: Tensor, x: Tensor
) -> list[Measure]:
    """`again` holds the elements of a second cast."""
    scaled = _scaled(x.double(), scales).abs()
    step = E2M1.spacing(scaled)
    lower = (scaled / step).floor()
    chance, up = scaled / step - lower, elements.abs() / step - lower
    measures = []
    for quarter in range(4):
        among = (chance * 4).floor() == quarter
        # Hardware uses few random bits per value, so its probabilities are quantized.
        slack = SIGMAS / 2 / math.sqrt(among.sum()) + 2**-7
        bias = (up - chance)[among].mean().item()
        why = f"unbiased rounding of {int(among.sum())} values, to {SIGMAS:g} sigma"
        measures.append(Measure(f"bias in quarter {quarter}", bias, why, low=-slack, high=slack))
    change = (elements != again).double().mean() / (2 * chance * (1 - chance)).mean()
    why = "each cast draws new random numbers"
    return [*measures, Measure("change between casts", change.item(), why, 0.9, 1.1, best=1)]


def _scaled(x: Tensor, scales: Tensor) -> Tensor:
    return torch.where(scales > 0, x / scales, 0).clamp(-E2M1.max, E2M1.max)


def _none_of(subject: str, wrong: Tensor, why: str) -> Measure:
    where = f"first at {wrong.nonzero()[0].tolist()}" if wrong.any() else ""
    return Measure(subject, int(wrong.sum()), why, high=0, where=where)

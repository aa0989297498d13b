"""Limits for what an optimizer stores, for gradient norms and for quantized parameters."""

import math

import torch
from torch import Tensor

from te_conformance.judge.block_casts import FP32_ROUNDINGS
from te_conformance.judge.comparisons import Comparison, explained
from te_conformance.judge.measure import Measure
from te_conformance.reference import blocks, scaling
from te_conformance.reference.formats import E2M1, E4M3, FORMATS, Fp8Format
from te_conformance.reference.optimizers import Sum
from te_conformance.spec import Recipe

FP32_ROUNDING = 2.0**-24
# A moment takes up to 7 operations, and SGD's weight 9. TE compiles Adam with fast math, whose
# quotients, roots and powers err by more: `reference.optimizers.adam` sizes its direction for that.
ROUNDINGS_IN_A_STEP = 16
# A thread adds 32 squares, two trees add 20 more levels, and each further launch one. The root
# halves the error, so this holds up to 200 launches, or 4e9 elements.
ROUNDINGS_IN_A_NORM = 128
# FusedAdam scales state of these dtypes, so that its amax becomes this value.
SCALED_TO = {torch.float16: 65504 / 2, torch.uint8: E4M3.max}


def rounding(values: Tensor, dtype: torch.dtype, scaled: bool = False) -> Tensor:
    """How far storing may move each value. `torch.uint8` stands for E4M3, as in FusedAdam."""
    info = torch.finfo(torch.float8_e4m3fn if dtype == torch.uint8 else dtype)
    unit = values.abs().max() / SCALED_TO[dtype] if scaled and dtype in SCALED_TO else 1
    return values.abs().clamp(min=unit * info.smallest_normal) * (info.eps / 2)


def judge_stored(name: str, got: Tensor, wanted: Sum, stored: Tensor | float, at: str) -> Measure:
    """`stored` is the `rounding` of the wanted values."""
    excess = ((got - wanted.value).abs() - stored).clamp(min=0)
    errors = (excess / (wanted.size * FP32_ROUNDING)).where(excess != 0, 0).flatten()
    worst = int(errors.argmax())  # A NaN counts as the largest.
    pair = (float(t.flatten()[worst]) for t in (got, wanted.value))
    where = "{}, element {}: {:.9g} should be {:.9g}".format(at, worst, *pair)
    why = "a step is computed in FP32, and its results are rounded once to their dtypes"
    subject = f"{name}, error in FP32 roundings"
    measure = Measure(subject, errors[worst].item(), why, high=ROUNDINGS_IN_A_STEP, where=where)
    allowed = stored + ROUNDINGS_IN_A_STEP * FP32_ROUNDING * wanted.size
    return explained(measure, Comparison("elements", got, wanted.value, allowed))


def judge_norms(name: str, got: Tensor, wanted: Tensor) -> Measure:
    errors = (got.cpu().double() / wanted - 1).abs() / FP32_ROUNDING
    subject, why = f"{name}, error in FP32 roundings", "squares are added in FP32, in any order"
    where = f"tensor {int(errors.argmax())}" if len(errors) > 1 else ""
    return Measure(subject, errors.max().item(), why, high=ROUNDINGS_IN_A_NORM, where=where)


def judge_quantized(
    name: str, got: Tensor, master: Tensor, recipe: Recipe, scale: float | None, at: str
) -> Measure:
    """`got` is dequantized to BF16 or better, with blocks along its rows. `scale` is delayed."""
    tied = torch.zeros(master.shape, dtype=torch.bool)
    if recipe.blocks:
        cast = blocks.quantize(master, recipe, "weight")
        wanted = cast.elements * cast.scales
        if recipe.scaling == "nvfp4":
            needed = blocks.block_amax(master.double(), 16, 16) / scaling.amax(master) * E4M3.max
            tied = _ties(needed, E4M3) | _ties(cast.scaled, E2M1)
    else:
        format = FORMATS[recipe.format_of("weight")]
        scale = scale or scaling.scale_for(scaling.amax(master), format)
        scale = 2.0 ** math.floor(math.log2(scale)) if recipe.power_2_scales else scale
        wanted = scaling.quantize(master, format, scale)
    room = rounding(wanted, torch.bfloat16) + FP32_ROUNDINGS * wanted.abs()
    wrong = ~((got.double() - wanted).abs() <= room) & ~tied
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        at += f", first at {list(first)}: {got[first]:.5g} should be {wanted[first]:.5g}"
    why = "a quantized parameter is its master weight, cast as the recipe says"
    return Measure(f"{name}, wrong elements", int(wrong.sum()), why, high=0, where=at)


def _ties(x: Tensor, format: Fp8Format) -> Tensor:
    """Near-ties, whose rounding depends on an order of FP32 operations that differs by release."""
    return format.round(x * (1 - FP32_ROUNDINGS)) != format.round(x * (1 + FP32_ROUNDINGS))

"""Delayed scaling at both ends of FP32's range.

TE builds its scale update and its casts without fast math, so their division, reciprocal and
product are IEEE's, subnormals included. What cuBLAS makes of such scales is not documented, so no
GEMM's result is judged.
"""

from itertools import product

import pytest
import torch

from te_conformance.checks.modelled_linear import ModelledLinear, with_amax
from te_conformance.checks.test_casts import cast_with_scale
from te_conformance.judge.measure import Expectations
from te_conformance.reference import scaling
from te_conformance.reference.formats import FORMATS
from te_conformance.spec import Format, Recipe
from te_conformance.targets.base import Casts, Target

pytestmark = [pytest.mark.te, pytest.mark.scaling, pytest.mark.fp8]

# At the top, a margin of 10 makes E4M3's scale subnormal. At the bottom, for each format and
# margin, one amax gives a scale whose inverse is subnormal, and the smaller ones overflow it.
MARGINS = [0, 10]
AMAXES = {"largest": [scaling.FP32_MAX, 1e38], "smallest": [3e-34, 3e-36, 3e-37, 3e-39, 1e-42]}


@pytest.mark.parametrize(
    "recipe", [Recipe("delayed", margin=m, history=2, amax_algo="most_recent") for m in MARGINS]
)
@pytest.mark.parametrize("end", AMAXES)
def test_scales_follow_an_amax_to_the_end_of_fp32_and_back(
    target: Target, recipe: Recipe, end: str, seed: int, expect: Expectations
) -> None:
    if target.rolls_zero_amax:
        pytest.skip("TE's Python scale update overflows before it applies the margin")
    layer = ModelledLinear(target, recipe, seed)
    for amax in [1.0, *AMAXES[end], 1.0]:
        expect(*layer.step_at(amax))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("end", AMAXES)
def test_casts_are_exact_at_the_end_of_fp32(
    target: Casts, format: Format, end: str, seed: int, expect: Expectations
) -> None:
    generator = torch.Generator().manual_seed(seed)
    for amax, margin in product(AMAXES[end], MARGINS):
        x = with_amax(amax, (32, 64), generator)
        scale = scaling.scale_for(scaling.amax(x), FORMATS[format], margin)
        expect(*cast_with_scale(target, x, format, scale))

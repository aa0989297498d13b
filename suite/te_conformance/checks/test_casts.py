"""Casts round, saturate and choose their scale exactly as FP8 and the recipe define."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch import Tensor

from te_conformance.checks.marks import uses
from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Expectations, Measure
from te_conformance.reference import scaling
from te_conformance.reference.formats import FORMATS
from te_conformance.spec import BF16, FP16, FP32, Format, Precision
from te_conformance.targets.base import Cast, Casts

pytestmark = [
    pytest.mark.scaling,
    pytest.mark.fp8,
    pytest.mark.quantized,
    uses(Casts),
    pytest.mark.parametrize("format", FORMATS),
]

VALUES = st.lists(st.floats(width=32, allow_subnormal=False), min_size=1, max_size=32)
FINITE = st.floats(width=32, allow_subnormal=False, allow_nan=False, allow_infinity=False)
SCALES = st.floats(2.0**-40, 2.0**40, width=32)


@pytest.mark.parametrize("source", [FP32, BF16, FP16])
def test_every_code_and_tie_rounds_to_nearest_even(
    target: Casts, format: Format, source: Precision, expect: Expectations
) -> None:
    codes = FORMATS[format].values().to(source.dtype)
    ties = (codes[:-1] / 2 + codes[1:] / 2).to(source.dtype)
    near_ties = [ties.nextafter(codes[:-1]), ties, ties.nextafter(codes[1:])]
    values = torch.cat([codes, *near_ties])
    expect(*cast_with_scale(target, matrix(torch.cat([values, -values])), format, 1.0))


@pytest.mark.parametrize("source", [BF16, FP16])
def test_every_16_bit_number_casts_right(
    target: Casts, format: Format, source: Precision, expect: Expectations
) -> None:
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(source.dtype)
    expect(*cast_with_scale(target, values.view(256, 256), format, scaling.fp32(1 / 3)))


def test_overflow_saturates_and_nan_stays_nan(
    target: Casts, format: Format, expect: Expectations
) -> None:
    top = FORMATS[format].max
    values = torch.tensor([top * 1.01, top * 1.1, top * 2, 3e38, math.inf, math.nan])
    expect(*cast_with_scale(target, matrix(torch.cat([values, -values])), format, 1.0))


def test_a_strided_tensor_casts_as_its_values_say(
    target: Casts, format: Format, expect: Expectations
) -> None:
    transposed = torch.linspace(-9, 9, 48 * 80).view(48, 80).T
    expect(*cast_with_scale(target, transposed, format, 7.0))


@given(values=VALUES, scale=SCALES)
def test_any_value_casts_right_at_any_scale(
    target: Casts, format: Format, expect: Expectations, values: list[float], scale: float
) -> None:
    expect(*cast_with_scale(target, matrix(torch.tensor(values)), format, scale))


@given(
    shape=st.sampled_from([(16, 16), (48, 272), (400, 144), (256, 1024)]),
    place=st.floats(-1, 1),
    peak=st.floats(2, 2**20, width=32),
    sign=st.sampled_from([1, -1]),
)
@example(shape=(400, 144), place=1.0, peak=3.0, sign=-1)
@example(shape=(400, 144), place=0.0, peak=3.0, sign=1)
def test_amax_is_found_wherever_it_lies(
    target: Casts,
    format: Format,
    expect: Expectations,
    shape: tuple[int, int],
    place: float,
    peak: float,
    sign: int,
) -> None:
    x = torch.linspace(-1, 1, math.prod(shape))
    x[round(abs(place) * (len(x) - 1))] = sign * peak
    expect(*cast_with_scale(target, x.view(shape), format, 100.0))


@uses("current")
@given(values=st.lists(FINITE, min_size=1, max_size=32))
@example(values=[0.0])
@example(values=[2.0**-126])  # The scale overflows FP32.
@example(values=[1.0, -3.0])
@example(values=[1.0, math.inf])
def test_current_scaling_maps_amax_to_the_largest_code(
    target: Casts, format: Format, expect: Expectations, values: list[float]
) -> None:
    x = matrix(torch.tensor(values))
    scale = scaling.scale_for(scaling.amax(x), FORMATS[format])
    expect(*judge_cast(target.cast(x.to(target.device), format), x, format, scale))


def matrix(values: Tensor) -> Tensor:
    """Pads with zeros to a shape that FP8 GEMMs accept."""
    return F.pad(values, (0, -len(values) % 1024)).view(-1, 64)


def cast_with_scale(target: Casts, x: Tensor, format: Format, scale: float) -> list[Measure]:
    cast = target.cast(x.to(target.device), format, torch.tensor(scale, device=target.device))
    measures = judge_cast(cast, x, format, scale)
    if cast.amax is not None and not x.isnan().any():  # TE does not say what NaN does to amax.
        why = "amax is the largest magnitude before scaling"
        measures.append(equal("amax", cast.amax, torch.tensor(scaling.amax(x)), why))
    return measures


def judge_cast(cast: Cast, x: Tensor, format: Format, scale: float) -> list[Measure]:
    wanted = scaling.cast(x, FORMATS[format], scale)
    why = f"x * {scale!r} in FP32, rounded to the nearest even {format} value and saturated"
    return [
        equal("inverse scale", cast.scale_inv, torch.tensor(1 / scale), "it is 1 / scale in FP32"),
        *(equal("FP8 values", FORMATS[format].decode(c), wanted, why, x) for c in cast.copies),
    ]

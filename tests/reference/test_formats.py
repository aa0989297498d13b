"""The reference casts, against two libraries and against the formats' definitions."""

import math

import gfloat
import ml_dtypes
import numpy as np
import pytest
import torch
from gfloat import formats

from te_conformance.reference import scaling
from te_conformance.reference.formats import E4M3, E5M2

EVERY_FP16 = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).double()


@pytest.mark.parametrize(
    ("ours", "theirs"), [(E4M3, ml_dtypes.float8_e4m3fn), (E5M2, ml_dtypes.float8_e5m2)]
)
def test_all_256_codes_decode_as_in_ml_dtypes(ours, theirs):
    wanted = np.arange(256, dtype=np.uint8).view(theirs).astype(np.float32)
    np.testing.assert_array_equal(ours.decode(torch.arange(256)).numpy(), wanted)


@pytest.mark.parametrize(
    ("ours", "theirs"), [(E4M3, formats.format_info_ocp_e4m3), (E5M2, formats.format_info_ocp_e5m2)]
)
@pytest.mark.parametrize("factor", [1, 1 + 2**-20, 1 - 2**-20, 1000])
def test_rounding_equals_gfloat_with_saturation(ours, theirs, factor):
    values = EVERY_FP16[EVERY_FP16.isfinite()] * factor
    wanted = gfloat.round_ndarray(theirs, values.numpy(), sat=True)
    np.testing.assert_array_equal(ours.round(values).numpy(), wanted)


@pytest.mark.parametrize(
    ("format", "value", "wanted"),
    [
        (E4M3, 17, 16),
        (E4M3, 19, 20),
        (E4M3, 465, 448),
        (E4M3, -math.inf, -448),
        (E4M3, 2**-10, 0),
        (E4M3, 1.01 * 2**-10, 2**-9),
        (E5M2, 61440, 57344),
        (E5M2, math.inf, 57344),
        (E5M2, 2**-17, 0),
    ],
)
def test_boundaries(format, value, wanted):
    assert format.round(torch.tensor([value], dtype=torch.float64)).item() == wanted


@pytest.mark.parametrize(
    ("amax", "margin", "wanted"),
    [
        (2, 0, 224),
        (2, 3, 28),
        (0, 0, 7),
        (math.inf, 0, 7),
        (math.nan, 0, 7),
        (1e-40, 0, 3.4028235e38),
    ],
)
def test_scale_formula(amax, margin, wanted):
    assert scaling.scale_for(amax, E4M3, margin, previous=7) == np.float32(wanted)


def test_delayed_scale_forgets_a_spike_after_one_window():
    model, scales = scaling.DelayedScale(E4M3, margin=0, length=3, algo="max"), []
    for amax in (4, 0, 1, 2, 1):
        model.observe(amax)
        scales.append(model.scale)
    assert scales == [112, 112, 112, 112, 224]
    assert model.history == [0, 2, 1]

"""The model of tensor-core addition, and the GEMM limits that derive from it."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from support import outside_data
from te_conformance.judge.gemm import Product, judge_gemm
from te_conformance.reference import scaling
from te_conformance.reference.accumulator import ADA, BLACKWELL, HOPPER
from te_conformance.reference.formats import E4M3, FORMATS


def matches(model, result, start=None):
    """Recordings from north-numerical-computing/MATLAB-tensor-core (BSD-2-Clause)."""
    data = {
        k: torch.from_numpy(v) for k, v in np.load(outside_data("tensor_core_e4m3.npz")).items()
    }
    got = model.dot(E4M3.decode(data["a"]), E4M3.decode(data["b"]), data.get(start))
    return int((got.float() == data[result]).sum())


def test_all_recorded_dot_products_are_reproduced():
    assert matches(HOPPER, "d_hopper") == 5000
    assert matches(ADA, "d_ada", "c_ada") == 5000


def test_whole_gemms_of_an_h100_are_reproduced_bit_for_bit():
    """Recordings from astding/mmaemu (Apache-2.0)."""
    folder = outside_data("h100-gemms")
    operands, jobs = (
        np.load(folder / "operands.npz"),
        json.loads((folder / "jobs.json").read_text()),
    )
    assert len(jobs) == 6
    for job in jobs:
        formats = tuple(FORMATS[name] for name in job["formats"])
        a, b = (
            format.decode(torch.from_numpy(operands[f"{job['id']}_{side}"]))
            for format, side in zip(formats, "ab", strict=True)
        )
        product = HOPPER.gemm(a, b, job["fast"], formats) * torch.tensor(job["scales"]).prod() + 0
        output = product.to(getattr(torch, job["out"])).view(torch.uint8).numpy()
        assert hashlib.sha256(output.tobytes()).hexdigest() == job["sha256"], job["id"]


@pytest.mark.parametrize("wrong", [{"fraction_bits": 12}, {"fraction_bits": 14}, {"block": 16}])
def test_the_recordings_tell_wrong_models_apart(wrong):
    assert matches(replace(HOPPER, **wrong), "d_hopper") < 4500


def test_a_sum_of_ones_stalls_without_promotion():
    ones = torch.ones(1, 32768)
    assert HOPPER.gemm(ones, ones, fast=True).item() == 16384
    assert HOPPER.gemm(ones, ones, fast=False).item() == 32768


@pytest.mark.parametrize("model", [ADA, HOPPER, BLACKWELL], ids=["ada", "hopper", "blackwell"])
@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("k", [16, 128, 768, 16384])
def test_healthy_accumulators_use_at_most_half_of_each_limit(model, fast, k):
    generator = torch.Generator().manual_seed(k)
    drawn = torch.randn(2, 48, k, generator=generator)
    a, b = scaling.cast(drawn, E4M3, 448 / scaling.amax(drawn))
    measures = judge_gemm("product", model.gemm(a, b, fast), Product.of(a, b), fast)
    assert max(measure.used for measure in measures) <= 0.5


def test_an_accumulator_with_three_bits_fewer_fails():
    a, b = E4M3.round(torch.randn(2, 48, 768, generator=torch.Generator().manual_seed(0)) * 100)
    got = replace(HOPPER, fraction_bits=10, result_bits=10).gemm(a, b, fast=True)
    assert not all(
        measure.passed for measure in judge_gemm("product", got, Product.of(a, b), fast=True)
    )

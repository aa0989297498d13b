"""GEMMs at training sizes, for which cuBLASLt picks different kernels than for small ones."""

import math

import pytest

from te_conformance.checks.cases import Case
from te_conformance.checks.marks import uses
from te_conformance.judge.measure import Expectations
from te_conformance.spec import (
    BF16,
    CURRENT,
    DELAYED,
    RECIPES,
    ROUND_TO_NEAREST,
    STOCHASTIC,
    Linear,
    Precision,
)
from te_conformance.spec.grid import Row
from te_conformance.targets.base import Gemms, Parts, Target
from te_conformance.workloads.hardware import large_tensors
from te_conformance.workloads.modules.problems import Data

pytestmark = [pytest.mark.numerics, pytest.mark.fp8]

ON_GPU = pytest.mark.only_on("cuda")
PLAIN = Case("4096", Linear(4096, 4096), tokens=(2048, 2), sampled=True)
IN_PATCHES = Case("4096", Linear(4096, 4096), Data(blocks=True), tokens=(2048, 2), sampled=True)
SMALLER = Case("2048", Linear(2048, 2048), tokens=(2048,), sampled=True)


@pytest.mark.parametrize(
    ("case", "precision"),
    [
        *(pytest.param(PLAIN, p, marks=ON_GPU) for p in (BF16, DELAYED, CURRENT)),
        *(pytest.param(IN_PATCHES, p, marks=[ON_GPU, pytest.mark.te]) for p in ROUND_TO_NEAREST),
        pytest.param(SMALLER, CURRENT, marks=[pytest.mark.only_on("cpu"), uses(Gemms)]),
    ],
)
def test_a_training_size_linear_is_right_in_every_tile(
    target: Target, case: Case, precision: Precision, seed: int, expect: Expectations
) -> None:
    expect(*case.compare(target, precision, seed))


@ON_GPU
@pytest.mark.te
@pytest.mark.parametrize(("case", "precision"), [(IN_PATCHES, p) for p in STOCHASTIC])
def test_a_training_size_nvfp4_linear_errs_as_ideal_nvfp4_does(
    target: Target, case: Case, precision: Precision, seed: int, expect: Expectations
) -> None:
    expect(*case.compare(target, precision, seed))


@pytest.mark.full
@pytest.mark.te
@pytest.mark.only_on("cuda", gib=(64, math.inf))  # Ten tensors of 4 GiB, and room to spare.
@uses(Parts)
@pytest.mark.parametrize("tiles", [large_tensors.TILES])
@pytest.mark.parametrize(
    ("family", "precision"),
    [
        *((family, BF16) for family in large_tensors.FAMILIES),
        *(("casts_and_gemms", Row("Linear", recipe).precision) for recipe in RECIPES),
    ],
)
def test_kernels_reach_past_two_billion_elements(
    target: Parts, family: str, precision: Precision, tiles: int, seed: int, expect: Expectations
) -> None:
    expect(*large_tensors.judge(target, family, precision, tiles, seed))

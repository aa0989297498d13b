"""The GEMMs that training runs are right. cuBLASLt picks its kernel by shape."""

import pytest

from te_conformance.checks.cases import Case
from te_conformance.judge.measure import Expectations
from te_conformance.spec import (
    BF16,
    BLOCK_SCALING,
    CURRENT,
    DELAYED,
    MXFP8,
    NVFP4,
    Linear,
    Precision,
)
from te_conformance.targets.base import Target
from te_conformance.workloads import linear_gemms
from te_conformance.workloads.problems import Data

pytestmark = [pytest.mark.numerics, pytest.mark.fp8]

ON_GPU = pytest.mark.only_on("cuda")
PLAIN = Case("4096", Linear(4096, 4096), tokens=(2048, 2))
IN_PATCHES = Case("4096", Linear(4096, 4096), Data(blocks=True), tokens=(2048, 2))
SMALLER = Case("2048", Linear(2048, 2048), tokens=(2048,))


@pytest.mark.parametrize(
    ("case", "precision"),
    [
        *(pytest.param(PLAIN, p, marks=ON_GPU) for p in (BF16, DELAYED, CURRENT)),
        *(
            pytest.param(IN_PATCHES, p, marks=[ON_GPU, pytest.mark.te])
            for p in (BLOCK_SCALING, MXFP8)
        ),
        pytest.param(
            SMALLER, CURRENT, marks=[pytest.mark.only_on("cpu"), pytest.mark.uses("gemm")]
        ),
    ],
)
def test_a_training_size_linear_is_right_in_every_tile(
    target: Target, case: Case, precision: Precision, seed: int, expect: Expectations
) -> None:
    problem = case.draw(precision, seed)
    got = problem.run_after_warmup(target, precision.recipe)
    # No kernel for these sizes has a tile under 16 x 16.
    expect(*linear_gemms.judge_each_element(problem, got, precision, stride=16))


@ON_GPU
@pytest.mark.te
@pytest.mark.parametrize(("case", "precision"), [(IN_PATCHES, NVFP4)])
def test_a_training_size_nvfp4_linear_errs_as_ideal_nvfp4_does(
    target: Target, case: Case, precision: Precision, seed: int, expect: Expectations
) -> None:
    problem = case.draw(precision, seed)
    got = problem.run_after_warmup(target, precision.recipe)
    # Local errors are judged on 16 x 16 samples, which then span a tile of 64 x 64.
    expect(*linear_gemms.judge_statistically(problem, got, precision, stride=4))

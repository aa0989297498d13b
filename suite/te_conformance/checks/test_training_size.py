"""GEMMs at training sizes, for which cuBLASLt picks different kernels than for small ones."""

import pytest

from te_conformance.checks.cases import Case
from te_conformance.checks.marks import uses
from te_conformance.judge.measure import Expectations
from te_conformance.spec import (
    BF16,
    CURRENT,
    DELAYED,
    ROUND_TO_NEAREST,
    STOCHASTIC,
    Linear,
    Precision,
)
from te_conformance.targets.base import Gemms, Target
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

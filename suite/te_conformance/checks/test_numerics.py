"""Each module's output and gradients match the float64 reference."""

import pytest

from te_conformance.checks import cases
from te_conformance.checks.cases import FP8, FUSED, GROUPED, LINEAR, NORMS, UNQUANTIZED, Case, cross
from te_conformance.judge.measure import Expectations
from te_conformance.spec import (
    DELAYED,
    IN_BLOCKS,
    ROUND_TO_NEAREST,
    STOCHASTIC,
    Linear,
    Precision,
)
from te_conformance.targets.base import Target

pytestmark = pytest.mark.numerics

BLOCK_DEEPER = [case for case in cases.IN_WHOLE_BLOCKS if not isinstance(case.spec, Linear)]
# NVFP4 rounds gradients stochastically, so even its Linear is compared statistically.
BLOCK_LINEAR = [case for case in cases.IN_WHOLE_BLOCKS if case not in BLOCK_DEEPER]
BLOCK_LINEAR.append(cases.PARTIAL_BLOCKS)


@pytest.mark.parametrize(
    ("case", "precision"), cross(LINEAR + NORMS + FUSED + GROUPED, UNQUANTIZED)
)
def test_module_is_exact_but_for_rounding(
    target: Target, case: Case, precision: Precision, seed: int, expect: Expectations
) -> None:
    expect(*case.compare(target, precision, seed))


@pytest.mark.parametrize(
    ("case", "precision"), cross(LINEAR, FP8) + cross(BLOCK_LINEAR, ROUND_TO_NEAREST)
)
def test_fp8_linear_multiplies_the_operands_of_its_recipe(
    target: Target, case: Case, precision: Precision, seed: int, expect: Expectations
) -> None:
    expect(*case.compare(target, precision, seed))


@pytest.mark.parametrize(
    ("case", "precision"),
    cross(FUSED + GROUPED, FP8) + cross(BLOCK_DEEPER, IN_BLOCKS) + cross(BLOCK_LINEAR, STOCHASTIC),
)
def test_fp8_module_errs_as_ideal_fp8_does(
    target: Target, case: Case, precision: Precision, seed: int, expect: Expectations
) -> None:
    expect(*case.compare(target, precision, seed))


@pytest.mark.parametrize(
    ("case", "precision"), cross([case for case in NORMS if case.label == "plain"], [DELAYED])
)
def test_fp8_leaves_a_norm_unquantized(
    target: Target, case: Case, precision: Precision, seed: int, expect: Expectations
) -> None:
    expect(*case.compare(target, precision, seed))

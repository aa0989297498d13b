"""Speed and peak memory match this device's baseline."""

from collections.abc import Callable

import pytest

from te_conformance.checks.marks import uses
from te_conformance.spec import TransformerLayer
from te_conformance.targets.base import Casts, Fp8Weights, Gemms
from te_conformance.timing.catalogue import CATALOGUE
from te_conformance.timing.workloads import Cast, Gemm, Generation, Pass, Step, Workload

pytestmark = [pytest.mark.benchmark, pytest.mark.fp8]

Timed = Callable[[Workload], None]


def each(kind: type[Workload]) -> pytest.MarkDecorator:
    params = [
        pytest.param(
            entry.workload,
            marks=[pytest.mark.only_on(entry.device, gib=entry.gib)]
            + [pytest.mark.full] * entry.full,
        )
        for entry in CATALOGUE
        if isinstance(entry.workload, kind)
    ]
    return pytest.mark.parametrize("workload", params)


@each(Step)
@uses(TransformerLayer)
def test_training_step_speed(timed: Timed, workload: Step) -> None:
    timed(workload)


@each(Gemm)
@uses(Gemms)
def test_gemm_speed(timed: Timed, workload: Gemm) -> None:
    timed(workload)


@each(Cast)
@uses(Casts)
def test_cast_speed(timed: Timed, workload: Cast) -> None:
    timed(workload)


@each(Pass)
def test_module_speed(timed: Timed, workload: Pass) -> None:
    timed(workload)


@each(Generation)
@uses(TransformerLayer, Fp8Weights)
def test_generation_speed(timed: Timed, workload: Generation) -> None:
    timed(workload)

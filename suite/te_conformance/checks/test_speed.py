"""Speed and peak memory match this device's baseline."""

from collections.abc import Callable

import pytest

from te_conformance.checks.marks import uses
from te_conformance.spec import TransformerLayer
from te_conformance.targets.base import Casts, Fp8Weights, Gemms, Parts
from te_conformance.timing.catalogue import CATALOGUE
from te_conformance.timing.workloads import (
    BlockStep,
    Cast,
    CoreAttention,
    Gemm,
    Generation,
    GroupedGemm,
    Pass,
    TrainingStep,
    Update,
    Workload,
)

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
        if type(entry.workload) is kind
    ]
    return pytest.mark.parametrize("workload", params)


@each(TrainingStep)
@uses(TransformerLayer)
def test_training_step_speed(timed: Timed, workload: TrainingStep) -> None:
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


@each(BlockStep)
@uses(Parts)
@pytest.mark.usefixtures("megatron_ready")
def test_megatron_step_speed(timed: Timed, workload: BlockStep) -> None:
    timed(workload)


@each(Update)
@uses(Parts)
@pytest.mark.usefixtures("megatron_ready")
def test_optimizer_speed(timed: Timed, workload: Update) -> None:
    timed(workload)


@each(CoreAttention)
@uses(Parts)
def test_attention_speed(timed: Timed, workload: CoreAttention) -> None:
    timed(workload)


@each(GroupedGemm)
@uses(Parts)
def test_grouped_gemm_speed(timed: Timed, workload: GroupedGemm) -> None:
    timed(workload)

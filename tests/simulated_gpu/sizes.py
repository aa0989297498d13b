"""Shrinks the cases that are sized for a GPU. Their names stay those of a real run."""

from dataclasses import replace

from te_conformance.checks.cases import Case
from te_conformance.spec import Linear
from te_conformance.timing import timer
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
)
from te_conformance.workloads.experts.permuting import Dispatch
from te_conformance.workloads.hardware import soak
from te_conformance.workloads.language import gpt, megatron

_TIMED_GPT = replace(gpt.SMALL, layers=1, batch=2)
_BY_NAME = {"side": 128, "repeats": 10, "tiles": 3, "routed_tokens": 21}


def shrink_constants():
    soak.SHAPES["cuda"] = soak.SHAPES["cpu"]
    timer.L2_FLUSH_BYTES, timer.KERNEL_WARMUP, timer.KERNEL_DURATION = 4, 1e-9, 1e-9
    timer.HOST_ROUNDS = 1
    for kind in (
        BlockStep,
        Cast,
        CoreAttention,
        Gemm,
        Generation,
        GroupedGemm,
        Pass,
        TrainingStep,
        Update,
    ):
        kind.rounds = replace(kind.rounds, warmup=1, timed=3)


def shrunk(name, value):
    match value:
        case gpt.Size():
            return gpt.SMALL
        case TrainingStep() | Generation():
            return replace(value, size=_TIMED_GPT)
        case BlockStep():
            return replace(value, size=replace(megatron.RESUMED, layers=1, triton=False))
        case CoreAttention():
            return replace(value, length=32)
        case GroupedGemm():
            return replace(value, rows=(32, 16, 48), linear=Linear(128, 256))
        case Gemm():
            return replace(value, tokens=128, linear=Linear(128, 256))
        case Dispatch():
            return replace(value, tokens=3, experts=16)
        case Cast():
            return replace(value, side=128)
        case Case(spec=Linear()):  # Still large enough for the fault `large_gemm_spoils_a_tile`.
            return replace(value, spec=Linear(2048, 2048), tokens=(1024, 2))
        case Pass(spec=spec):
            widths = {field: 128 for field in ("width", "out", "ffn") if hasattr(spec, field)}
            heads = {"heads": 2} if hasattr(spec, "heads") else {}
            return replace(value, spec=replace(spec, **widths, **heads), tokens=(64, 2))
    return _BY_NAME.get(name, value)

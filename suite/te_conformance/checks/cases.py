"""The modules, options and data that the numerics checks cover."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pytest
import torch

from te_conformance.judge.measure import Measure
from te_conformance.spec import (
    BF16,
    CURRENT,
    DELAYED,
    FP16,
    FP32,
    IN_BLOCKS,
    Attention,
    GroupedLinear,
    LayerNormLinear,
    LayerNormMLP,
    Linear,
    ModuleSpec,
    Norm,
    Precision,
    Recipe,
    TransformerLayer,
)
from te_conformance.targets.base import Target
from te_conformance.workloads.language.gpt import SMALL, STANDARD
from te_conformance.workloads.modules import comparing
from te_conformance.workloads.modules.problems import Data, Problem


@dataclass(frozen=True)
class Case:
    label: str
    spec: ModuleSpec
    data: Data = field(default_factory=Data)
    tokens: tuple[int, ...] = (64, 4)
    full_only: bool = False
    sampled: bool = False

    def draw(self, precision: Precision, seed: int) -> Problem:
        return comparing.draw(self.spec, precision.dtype, self.tokens, self.data, seed)

    def compare(self, target: Target, precision: Precision, seed: int) -> list[Measure]:
        return comparing.compare(
            target, self.spec, precision, self.tokens, self.data, seed, self.sampled
        )

    def __str__(self) -> str:
        kind = self.spec.norm if isinstance(self.spec, Norm) else type(self.spec).__name__
        return f"{kind}-{self.label}"


SIZES = [
    pytest.param(SMALL, marks=pytest.mark.only_on("cpu")),
    pytest.param(STANDARD, marks=pytest.mark.only_on("cuda")),
]

UNQUANTIZED = [FP32, BF16, FP16]
FP8 = [
    DELAYED,
    CURRENT,
    Precision("bf16", Recipe("delayed", "E4M3")),
    Precision("bf16", Recipe("current", "E4M3")),
    Precision("fp32", Recipe("delayed")),
    Precision("fp16", Recipe("current")),
]

LARGE = Data(input=300, weight=1.5, gradient=40)
TINY = Data(input=3e-3, gradient=1e-7)  # The input's variance is near the norms' epsilon.
OUTLIERS = Data(outlier=20)
STRIDED = Data(strided=True)

_linear = Linear(256, 384)
LINEAR = [
    Case("plain", _linear),
    Case("no_bias", replace(_linear, bias="off")),
    Case("returned_bias", replace(_linear, bias="returned")),
    Case("large_bias", _linear, Data(bias=8)),
    Case("large", _linear, LARGE),
    Case("tiny", replace(_linear, bias="off"), replace(TINY, weight=1e-3)),
    Case("outliers", _linear, Data(outlier=1000)),
    Case("strided", _linear, STRIDED),
    Case("odd_shape", Linear(176, 112), tokens=(144,)),
    Case("smallest", Linear(16, 16), tokens=(16,)),
    Case("long_k", Linear(8192, 64), tokens=(64,)),
    Case("many_tokens", Linear(64, 64), tokens=(8192,)),
    Case("many_outputs", Linear(64, 8192), tokens=(64,)),
    Case("llm", Linear(4096, 4096), tokens=(512, 2), full_only=True),
    Case("longest_k", Linear(16384, 256), tokens=(256,), full_only=True),
    Case("odd_and_large", Linear(1040, 2064), tokens=(1072,), full_only=True),
]

NORMS = [
    case
    for norm in (Norm(256), Norm(256, "RMSNorm"))
    for case in (
        Case("plain", norm),
        Case("zero_centered", replace(norm, zero_centered_gamma=True)),
        Case("offset", norm, Data(offset=8)),
        Case("tiny", norm, TINY),
        Case("strided", norm, STRIDED),
        Case("odd_shape", replace(norm, width=176), tokens=(144,)),
        Case("llm", replace(norm, width=8192), tokens=(1024,), full_only=True),
    )
]

_normed = LayerNormLinear(128, 256)
_mlp = LayerNormMLP(128, 256)
_layer = TransformerLayer(128, 256, heads=2)
FUSED = [
    Case("plain", _normed),
    Case("rms_no_bias", replace(_normed, norm="RMSNorm", bias="off")),
    Case(
        "zero_centered_returned_bias", replace(_normed, zero_centered_gamma=True, bias="returned")
    ),
    Case("outliers", _normed, OUTLIERS),
    Case("tiny", _normed, TINY),
    Case("strided", _normed, STRIDED),
    Case("odd_shape", LayerNormLinear(176, 112), tokens=(144,)),
    Case("llm", LayerNormLinear(2048, 6144), tokens=(512, 2), full_only=True),
    Case("plain", _mlp),
    *(
        Case(activation, replace(_mlp, activation=activation))
        for activation in ("relu", "srelu", "qgelu", "geglu", "reglu")
    ),
    Case("llama", replace(_mlp, activation="swiglu", norm="RMSNorm", bias="off")),
    Case("zero_centered_returned_bias", replace(_mlp, zero_centered_gamma=True, bias="returned")),
    Case("large", _mlp, LARGE),
    Case("strided", _mlp, STRIDED),
    Case("odd_shape", LayerNormMLP(176, 208), tokens=(272,)),
    Case("llm", LayerNormMLP(1024, 4096), tokens=(512, 2), full_only=True),
    Case("plain", _layer, tokens=(64, 8)),
    Case("batch_first", replace(_layer, layout="bshd"), STRIDED, tokens=(4, 64)),
    Case("no_mask", replace(_layer, mask="no_mask", zero_centered_gamma=True)),
    Case("padding", replace(_layer, mask="padding")),
    Case("padding_causal", replace(_layer, mask="padding_causal", layout="bshd"), tokens=(4, 64)),
    Case("llama", replace(_layer, activation="swiglu", norm="RMSNorm", bias="off")),
    Case("tiny", _layer, TINY),
    Case("gpt2", TransformerLayer(768, 3072, heads=12), tokens=(256, 4), full_only=True),
    Case("long", TransformerLayer(256, 512, heads=2), tokens=(2048, 1), full_only=True),
]


_grouped = GroupedLinear(128, 192, rows=(96, 0, 16, 208))
GROUPED = [
    Case("plain", _grouped, Data(blocks=True), tokens=(320,)),
    Case("empty_ends", replace(_grouped, rows=(0, 256, 0), bias="off"), tokens=(256,)),
]

_attention = Attention(heads=4, kv_heads=4, channels=64)
ATTENTION = [
    Case("plain", _attention),
    Case("no_mask", replace(_attention, mask="no_mask", layout="bshd"), tokens=(4, 64)),
    Case("padding", replace(_attention, mask="padding")),
    Case("padding_causal", replace(_attention, mask="padding_causal")),
    Case("window", replace(_attention, window=3)),
    Case("grouped_queries", replace(_attention, kv_heads=2)),
    Case("long", Attention(4, 1, 128, window=1024), tokens=(2048, 1), full_only=True),
]
BACKENDS = [pytest.param("flash", marks=pytest.mark.only_on("cuda")), "fused", "unfused"]


def _in_patches(label: str, spec: ModuleSpec, tokens: int) -> Case:
    return Case(label, spec, Data(blocks=True), tokens=(tokens,), full_only=True)


# Multiples of 128 suit every block recipe. A kernel's last tile is half empty at 64 more.
IN_WHOLE_BLOCKS = [
    Case("plain", _linear, Data(blocks=True)),
    Case("large", _linear, replace(LARGE, blocks=True)),
    Case("tiny", replace(_linear, bias="off"), replace(TINY, weight=1e-3)),
    Case("llm", Linear(2048, 2048), Data(blocks=True), tokens=(512, 2), full_only=True),
    Case("plain", _normed),
    Case("plain", _mlp),
    Case("plain", _layer),
    Case("plain", GroupedLinear(128, 256, rows=(128, 0, 256)), Data(blocks=True), tokens=(384,)),
    _in_patches("odd_multiples_of_64", Linear(192, 320), 448),
    _in_patches("odd_multiples_of_64", LayerNormMLP(192, 320), 448),
    _in_patches("odd_multiples_of_64", GroupedLinear(192, 320, rows=(128, 256)), 384),
    _in_patches("empty_first", GroupedLinear(128, 256, rows=(0, 128, 384, 256)), 768),
    _in_patches("empty_last", GroupedLinear(128, 256, rows=(256, 384, 128, 0)), 768),
]
PARTIAL_BLOCKS = Case("partial_blocks", Linear(160, 96), Data(blocks=True), tokens=(224,))


def cross(cases: list[Case], precisions: list[Precision]) -> list[object]:
    """Cases times precisions. At `quick`, only plain cases run in the less common precisions."""
    crossed: list[object] = []
    for case in cases:
        for precision in precisions:
            if precision.dtype == torch.float16 and not _fits_fp16(case.data):
                continue
            plain = case.label == "plain"
            common = precision in (FP32, BF16, DELAYED, CURRENT, *IN_BLOCKS)
            quick = plain or (common and not case.full_only)
            marks = [pytest.mark.full] * (not quick) + [pytest.mark.fp8] * (precision == BF16)
            crossed.append(pytest.param(case, precision, marks=marks))
    return crossed


def named(cases: Mapping[str, object], *quick: str) -> list[Any]:
    """Parameters with their names as ids. Only those in `quick` run at that level."""
    return [
        pytest.param(case, id=name, marks=[pytest.mark.full] * (name not in quick))
        for name, case in cases.items()
    ]


def _fits_fp16(data: Data) -> bool:
    return data.gradient == 1 and data.outlier <= OUTLIERS.outlier

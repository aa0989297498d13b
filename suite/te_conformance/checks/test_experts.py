"""Tokens reach their experts, and the results and gradients find their way back."""

from typing import get_args

import pytest

from te_conformance.checks.compiling import skip_without_a_compiler
from te_conformance.checks.marks import uses
from te_conformance.judge.measure import Expectations
from te_conformance.machine.description import Machine
from te_conformance.spec import (
    BF16,
    BLOCK_SCALING,
    CURRENT,
    DELAYED,
    FP16,
    FP32,
    IN_BLOCKS,
    MXFP8,
    Precision,
)
from te_conformance.spec.experts import Way
from te_conformance.targets.base import Parts
from te_conformance.workloads.experts import mixture, permuting
from te_conformance.workloads.experts.permuting import Dispatch

pytestmark = [pytest.mark.te, pytest.mark.fp8, pytest.mark.numerics, uses(Parts)]

FULL, ON_A_GPU = pytest.mark.full, pytest.mark.only_on("cuda")
WAYS: tuple[Way, ...] = get_args(Way)

# Triton compiles and tunes its kernels for each width, type and number of experts: these are few.
PLAIN = Dispatch("plain", unused=(1,))
DISPATCHES = [
    Dispatch("dropped", dropped=True),
    Dispatch("empty_ends", unused=(0, 3), multiple=3),  # No expert needs padding.
    Dispatch("one_token", tokens=1),
    Dispatch("no_tokens", tokens=0),
    Dispatch("strided", strided=True),
    Dispatch("frozen", tokens=4, frozen=True),
    Dispatch("wide", tokens=2, experts=7, topk=5, width=4104),
]
DEEPSEEK = Dispatch("deepseek_v3", 4099, 256, 8, width=264, unused=(0, 9), dropped=True)
PERMUTATIONS = [
    pytest.param(PLAIN, "with_probs", BF16),
    *(pytest.param(PLAIN, way, BF16, marks=FULL) for way in WAYS if way != "with_probs"),
    *(pytest.param(case, way, BF16, marks=FULL) for case in DISPATCHES for way in WAYS),
    *(pytest.param(PLAIN, way, p, marks=FULL) for way in ("mask", "index") for p in (FP32, FP16)),
    pytest.param(Dispatch("odd_width", 5, 1, 1, width=67), "mask", BF16, marks=FULL),
    *(pytest.param(DEEPSEEK, way, BF16, marks=[FULL, ON_A_GPU]) for way in WAYS),
]
# TE wants as many rows of scales as tokens, and pads those to 4 or, for MXFP8, to 128.
_few = Dispatch("few", tokens=8, width=256)
QUANTIZED = [
    pytest.param(_few, "mask", DELAYED),
    pytest.param(_few, "mask", BLOCK_SCALING, marks=FULL),
    pytest.param(_few, "with_padding", BLOCK_SCALING, marks=FULL),
    pytest.param(Dispatch("tile", 128, 2, 1, 128), "with_probs", MXFP8, marks=FULL),
]
CHUNKS = {"uneven": [3, 0, 1, 5, 0, 2], "one": [4], "many": [1, 0, 0] * 11, "no_tokens": [0, 0]}
GROUPS = {
    "uneven": ([5, 0, 16, 33, 1], 72, 16),
    "aligned": ([32, 0, 16], 72, 16),
    "no_tokens": ([0, 0], 72, 16),
    "odd_width": ([0, 131, 300, 0], 267, 128),
    "many": ([n % 37 for n in range(150)], 72, 32),  # One launch takes 64 groups.
}
MIXTURES = [
    pytest.param("with_probs", 21, CURRENT),
    *(pytest.param("mask", 21, p, marks=FULL) for p in (BF16, DELAYED, *IN_BLOCKS)),
    *(pytest.param("with_padding", 21, p, marks=FULL) for p in (BF16, MXFP8)),
    *(pytest.param("index", 301, p, marks=FULL) for p in (BF16, DELAYED, CURRENT, *IN_BLOCKS)),
    *(pytest.param("mask", 0, p, marks=FULL) for p in (BF16, DELAYED, CURRENT, *IN_BLOCKS)),
    pytest.param("with_probs", 4099, BLOCK_SCALING, marks=[FULL, ON_A_GPU]),
]


def first_at_quick(names: dict[str, object]) -> list[object]:
    return [pytest.param(name, marks=[FULL] * bool(i)) for i, name in enumerate(names)]


@pytest.mark.parametrize(("case", "way", "precision"), PERMUTATIONS)
def test_tokens_go_to_their_experts_and_back(
    target: Parts,
    machine: Machine,
    case: Dispatch,
    way: Way,
    precision: Precision,
    seed: int,
    expect: Expectations,
) -> None:
    if way != "index":
        skip_without_a_compiler(machine)
    expect(*permuting.compare(target, case, way, precision.dtype, seed))


@pytest.mark.parametrize(("case", "way", "precision"), QUANTIZED)
def test_fp8_tokens_take_their_scales_along(
    target: Parts,
    machine: Machine,
    case: Dispatch,
    way: Way,
    precision: Precision,
    seed: int,
    expect: Expectations,
) -> None:
    skip_without_a_compiler(machine)
    assert precision.recipe
    expect(*permuting.compare_quantized(target, case, way, precision.recipe, seed))


@pytest.mark.parametrize("precision", [BF16])
@pytest.mark.parametrize("way", ["with_probs", pytest.param("alone", marks=FULL)])
@pytest.mark.parametrize("chunks", first_at_quick({**CHUNKS}))
def test_chunks_of_tokens_are_sorted(
    target: Parts,
    machine: Machine,
    chunks: str,
    way: str,
    precision: Precision,
    seed: int,
    expect: Expectations,
) -> None:
    skip_without_a_compiler(machine)
    sizes, with_probs = CHUNKS[chunks], way == "with_probs"
    expect(*permuting.compare_sorted_chunks(target, sizes, 523, with_probs, precision.dtype, seed))


@pytest.mark.parametrize(
    "precision", [DELAYED, pytest.param(Precision("fp32", DELAYED.recipe), marks=FULL)]
)
@pytest.mark.parametrize("groups", first_at_quick({**GROUPS}))
def test_padding_adds_zeros_and_unpadding_removes_them(
    target: Parts, groups: str, precision: Precision, seed: int, expect: Expectations
) -> None:
    with target.autocast(precision.recipe):
        expect(*permuting.compare_padding(target, *GROUPS[groups], precision.dtype, seed))


@FULL
@pytest.mark.parametrize("precision", [DELAYED])
@pytest.mark.parametrize("way", ["mask", "index", "padding"])
@pytest.mark.parametrize(
    "routed_tokens",
    [
        pytest.param(2**18 + 3, marks=pytest.mark.only_on("cuda", gib=(38, 1e9))),
        pytest.param(3, marks=pytest.mark.only_on("cpu")),
    ],
)
def test_a_huge_batch_of_tokens_keeps_its_last_rows(
    target: Parts,
    machine: Machine,
    routed_tokens: int,
    way: Way,
    precision: Precision,
    expect: Expectations,
) -> None:
    if way == "mask":
        skip_without_a_compiler(machine)
    with target.autocast(precision.recipe):
        expect(*permuting.compare_last_rows(target, way, routed_tokens))


@pytest.mark.parametrize(("way", "routed_tokens", "precision"), MIXTURES)
def test_a_mixture_of_experts_equals_the_dense_sum(
    target: Parts,
    machine: Machine,
    way: Way,
    routed_tokens: int,
    precision: Precision,
    seed: int,
    expect: Expectations,
) -> None:
    if way != "index":
        skip_without_a_compiler(machine)
    expect(*mixture.compare(target, way, routed_tokens, precision, seed))

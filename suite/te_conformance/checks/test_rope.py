"""Rotary position embeddings: the table of angles, and the rotation by it."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from te_conformance.checks.cases import named
from te_conformance.checks.marks import uses
from te_conformance.judge.measure import Expectations
from te_conformance.judge.rope import judge_table
from te_conformance.spec import BF16, FP16, FP32, Precision
from te_conformance.spec.attention import Batch, Rotation, Table
from te_conformance.targets.base import Parts
from te_conformance.workloads.attention import rope

pytestmark = [pytest.mark.te, pytest.mark.fp8, pytest.mark.numerics, uses(Parts)]

LONGEST = 131072
_far = Table(256, offset=LONGEST - 256)
_stretched = Table(1000, seq_len_interpolation_factor=3, pretrained_max_position_embeddings=512)
TABLES = {
    "llama": replace(_far, dim=128, rotary_base=500000.0),
    "plain": Table(1000),
    "long": Table(LONGEST, rotary_base=1e6),
    "partial": Table(1000, dim=96, rotary_percent=0.25),
    "interleaved": replace(_far, interleaved=True, rotary_percent=0.5),
    "interpolated": replace(_stretched, offset=77),
    "interpolated_further": replace(_stretched, length=5000),
}

_packed = Batch("thd", (70, 2, 128, 34))
_BATCHES = (Batch("sbhd", (50,) * 4), Batch("bshd", (50,) * 4), _packed)
ROTATIONS = {
    f"{name}_{batch.layout}": rotation
    for batch in _BATCHES
    for name, rotation in {
        "plain": Rotation(batch, _far),
        "partial": Rotation(batch, replace(_far, dim=96, rotary_percent=0.25)),
        "interleaved": Rotation(batch, replace(_far, interleaved=True, rotary_percent=0.5)),
        "many_heads": Rotation(batch, Table(128, dim=128), heads=17),
        "transposed": Rotation(batch, replace(_far, rotary_percent=0.5), view="transposed"),
        "sliced": Rotation(batch, _far, view="sliced"),
        "start_positions": Rotation(batch, _far, start_positions=(100, 0, 7, 206)),
    }.items()
} | {
    "odd_sequences": Rotation(Batch("thd", (0, 33, 0, 1, 95, 0)), _far),
    # Another kernel takes batches whose sequences are far shorter than the table.
    "many_sequences": Rotation(Batch("thd", tuple(range(1, 18)) * 20), Table(16384), heads=1),
    "first_of_two_ranks": Rotation(_packed, _far, cp_size=2),
    "third_of_four_ranks": Rotation(_packed, Table(512), cp_size=4, cp_rank=2),
}
LONG = {
    "sbhd": Rotation(Batch("sbhd", (LONGEST,)), Table(LONGEST, dim=16), heads=1),
    "thd": Rotation(Batch("thd", (3, LONGEST, 500)), Table(LONGEST, dim=16), heads=1),
}
IN_ONE_TENSOR = {
    name: rotation
    for name, rotation in ROTATIONS.items()
    if rotation.batch.layout != "thd" and not (rotation.view or rotation.start_positions)
}
fused_and_not = pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])


@pytest.mark.parametrize(
    "precision", [FP32, *(pytest.param(p, marks=pytest.mark.only_on("cuda")) for p in (BF16, FP16))]
)
@pytest.mark.parametrize("table", named(TABLES, "llama"))
def test_rope_table_is_exact_in_fp32(
    target: Parts, table: Table, precision: Precision, expect: Expectations
) -> None:
    """Also under `torch.autocast` to a narrower precision."""
    with nullcontext() if precision == FP32 else torch.autocast("cuda", precision.dtype):
        angles = rope.table_of(target, table)
    expect(judge_table(angles, table))


@pytest.mark.parametrize(
    "precision", [BF16, *(pytest.param(p, marks=pytest.mark.full) for p in (FP32, FP16))]
)
@pytest.mark.parametrize("rotation", named(ROTATIONS, "plain_sbhd", "partial_thd"))
@fused_and_not
def test_rope_turns_each_pair_of_channels(
    target: Parts,
    fused: bool,
    rotation: Rotation,
    precision: Precision,
    seed: int,
    expect: Expectations,
) -> None:
    expect(*rope.compare(target, rotation, fused, precision.dtype, seed))


@pytest.mark.parametrize("precision", [BF16])
@pytest.mark.parametrize("rotation", named(LONG))
@fused_and_not
def test_rope_reaches_the_end_of_a_long_context(
    target: Parts,
    fused: bool,
    rotation: Rotation,
    precision: Precision,
    seed: int,
    expect: Expectations,
) -> None:
    expect(*rope.compare(target, rotation, fused, precision.dtype, seed))


@pytest.mark.parametrize("precision", [BF16, pytest.param(FP32, marks=pytest.mark.full)])
@pytest.mark.parametrize("rotation", named(IN_ONE_TENSOR, "partial_sbhd"))
def test_rope_splits_and_turns_a_qkv_tensor(
    target: Parts, rotation: Rotation, precision: Precision, seed: int, expect: Expectations
) -> None:
    expect(*rope.compare_fused_qkv(target, rotation, precision.dtype, seed))

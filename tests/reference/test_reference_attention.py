"""The references for attention and rotary positions, and the judge of dropout."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from te_conformance.judge.dropout import judge_dropped
from te_conformance.reference import rope
from te_conformance.reference.arithmetic import Exact
from te_conformance.reference.attention import AttentionFormula
from te_conformance.spec.attention import Batch, Call, Core, Rotation, Table


@pytest.mark.parametrize(
    ("mask", "theirs"), [("causal", causal_upper_left), ("causal_bottom_right", causal_lower_right)]
)
def test_a_packed_sequence_equals_torch_attention_on_it_alone(mask, theirs):
    core = Core(4, 2, channels=6, value_channels=3, softmax_scale=0.3)
    call = Call(Batch("thd", (3, 5), multiple=4), f"padding_{mask}", key_lengths=(6, 7))
    torch.manual_seed(0)
    q, k, v = (torch.randn(shape).double() for shape in ((12, 4, 6), (16, 2, 6), (16, 2, 3)))
    alone = (t.transpose(0, 1)[None] for t in (q[4:9], k[8:15], v[8:15]))
    wanted = F.scaled_dot_product_attention(*alone, theirs(5, 7), scale=0.3, enable_gqa=True)
    got = AttentionFormula(core, call)(Exact(), q, k, v)
    torch.testing.assert_close(got[4:9], wanted[0].transpose(0, 1))


@pytest.mark.parametrize(("interleaved", "partner"), [(False, 2), (True, 1)])
def test_the_first_pair_turns_by_a_radian_a_position(interleaved, partner):
    by = rope.angles(Table(1, offset=3, dim=8, rotary_base=100.0, rotary_percent=0.5))
    torch.testing.assert_close(by, torch.tensor([[3, 0.3]], dtype=torch.float64))
    x = torch.tensor([1.0, 0, 0, 0, 5, 6, 7, 8], dtype=torch.float64)
    wanted = x.clone()
    wanted[0], wanted[partner] = math.cos(3), math.sin(3)
    torch.testing.assert_close(rope.rotate(x[None, None], by, interleaved)[0, 0], wanted)


def test_a_rank_holds_a_chunk_from_each_end():
    rotation = Rotation(Batch("thd", (4, 2)), Table(16), cp_size=2, cp_rank=0)
    assert rope.positions(rotation).tolist() == [0, 1, 6, 7, 0, 3]


@pytest.mark.parametrize("axis", range(4))
def test_a_dropout_mask_that_repeats_along_any_axis_is_caught(axis):
    dropped = torch.rand(2, 64, 4, 64, generator=torch.Generator().manual_seed(0)) < 0.125
    visible = torch.ones_like(dropped)
    assert all(measure.passed for measure in judge_dropped(dropped, visible, 0.125))
    repeated = torch.cat([dropped.chunk(2, axis)[0]] * 2, axis)
    assert not all(measure.passed for measure in judge_dropped(repeated, visible, 0.125))

"""DotProductAttention as trainers call it, on each backend that TE finds fit for the call."""

from dataclasses import replace

import pytest
import torch

from te_conformance.checks.cases import BACKENDS, named
from te_conformance.checks.marks import uses
from te_conformance.judge.measure import Expectations, Measure
from te_conformance.judge.sums import judge_sum
from te_conformance.spec import BF16, CURRENT, FP16, FP32, Precision
from te_conformance.spec.attention import Batch, Call, Core
from te_conformance.targets.base import Parts
from te_conformance.workloads.attention import dot_product, dropout, layer
from te_conformance.workloads.attention.dot_product import AttentionPass

pytestmark = [pytest.mark.te, pytest.mark.fp8, pytest.mark.numerics, uses(Parts)]

_grouped, _ungrouped = Core(), Core(kv_heads=4)
_deepseek = Core(2, 2, channels=192, value_channels=128, softmax_scale=0.1147)
_lengths, _longer = (70, 1, 128, 41), (100, 17, 192, 41)
_causal = Call(Batch("sbhd", (64, 64)), "causal")
_unmasked = Call(Batch("bshd", (64, 64)), "no_mask")
_padded = Call(Batch("bshd", _lengths), "padding_causal")
_packed = Call(Batch("thd", _lengths), "padding_causal")
_gaps = Call(Batch("thd", _lengths, multiple=16), "padding_causal")
_BOTTOM_RIGHT, _PADDED_BOTTOM_RIGHT = "causal_bottom_right", "padding_causal_bottom_right"

CALLS = {
    "packed": (_grouped, _packed),
    "packed_unmasked": (_ungrouped, replace(_packed, mask="padding")),
    "packed_window": (_grouped, replace(_packed, window=(20, 0))),
    "packed_without_max_seqlen": (_grouped, replace(_packed, gives_max_seqlen=False)),
    "packed_alone": (_grouped, replace(_packed, queries=Batch("thd", (97,)))),
    "packed_many": (_grouped, replace(_packed, queries=Batch("thd", tuple(range(1, 40))))),
    "packed_long": (Core(2, 1, 128, 128), replace(_packed, queries=Batch("thd", (7, 1030, 257)))),
    "packed_deepseek": (_deepseek, _packed),
    "packed_more_keys": (_grouped, replace(_packed, key_lengths=_longer)),
    "packed_bottom_right": (_grouped, Call(_packed.queries, _PADDED_BOTTOM_RIGHT, _longer)),
    "packed_3hd": (_ungrouped, replace(_packed, views="3hd")),
    "packed_h2d": (_grouped, replace(_packed, views="h2d")),
    "gaps": (_grouped, _gaps),
    "gaps_without_max_seqlen": (_ungrouped, replace(_gaps, gives_max_seqlen=False)),
    "gaps_more_keys": (_grouped, Call(_gaps.queries, "padding", _longer)),
    "deepseek": (_deepseek, _causal),
    "deepseek_padded": (_deepseek, _padded),
    "wider_values": (Core(value_channels=128), _causal),
    "wide_heads": (Core(2, 1, 256, 256), _causal),
    "odd_sizes": (Core(6, 3, 80, 80), Call(Batch("sbhd", (77,) * 3), "causal")),
    "softmax_scale": (Core(softmax_scale=1 / 64), _causal),
    "softcap": (Core(softcap=2.0), _causal),
    "off_by_one": (Core(softmax_type="off-by-one"), _causal),
    "alibi": (_grouped, replace(_causal, alibi=True)),
    "two_sided_window": (_grouped, replace(_unmasked, window=(9, 4))),
    "more_keys": (_grouped, replace(_causal, key_lengths=(192, 192))),
    "more_keys_unmasked": (_grouped, replace(_unmasked, key_lengths=(100, 100))),
    "more_keys_padded": (_grouped, Call(_padded.queries, "padding", _longer)),
    "fewer_keys": (_grouped, Call(Batch("sbhd", (128, 128)), "causal", (64, 64))),
    "fewer_keys_unmasked": (_grouped, Call(Batch("sbhd", (160, 160)), "no_mask", (64, 64))),
    "bottom_right": (_grouped, Call(_causal.queries, _BOTTOM_RIGHT, (192, 192))),
    "bottom_right_window": (_grouped, Call(_causal.queries, _BOTTOM_RIGHT, (192, 192), (20, 0))),
    "bottom_right_padded": (_grouped, Call(_padded.queries, _PADDED_BOTTOM_RIGHT, _longer)),
    "3hd": (_ungrouped, replace(_unmasked, views="3hd")),
    # FlashAttention has a kernel of its own for rearranging this one.
    "h3d": (Core(2, 2, 128, 128), Call(Batch("sbhd", (128,) * 4), "causal", views="h3d")),
    "2hd": (_grouped, replace(_causal, views="2hd")),
}
IN_EVERY_PRECISION = ("packed", "gaps", "deepseek", "bottom_right")
UNCACHED = Call(Batch("sbhd", (56,) * 5), "causal")  # No other check has this shape.

# Each call keeps most of what a cache could take for its key.
SERIES = {
    "masks": [
        _causal,
        replace(_causal, mask="no_mask"),
        replace(_causal, window=(5, 0)),
        replace(_causal, window=(30, 0)),
        Call(Batch("sbhd", (64, 20)), "padding_causal"),
        Call(Batch("sbhd", (33, 64)), "padding_causal"),
        _causal,
    ],
    "shapes": [
        Call(Batch(layout, (length,) * count), "causal")
        for layout in ("sbhd", "bshd")
        for length, count in ((12, 12), (12, 6), (72, 1), (72, 2))
    ],
    "key_lengths": [
        Call(_causal.queries, _BOTTOM_RIGHT, (length, length)) for length in (128, 64, 192, 128)
    ],
    "diagonals": [
        Call(Batch("sbhd", (60, 60)), mask, (100, 100)) for mask in ("causal", _BOTTOM_RIGHT) * 2
    ],
    "packings": [
        _packed,
        replace(_packed, queries=Batch("thd", _lengths[::-1])),
        replace(_packed, queries=Batch("thd", (200, 40))),
        _causal,
        _packed,
    ],
    "alibi": [
        Call(Batch("sbhd", (length, length)), "causal", alibi=alibi)
        for length, alibi in ((64, True), (128, True), (128, False), (64, True))
    ],
    "backends": [_causal, replace(_causal, mask="arbitrary"), _causal],
}
LAYERS = {
    "packed": (_packed, {}),
    "causal": (Call(Batch("sbhd", (64,) * 4), "causal"), {}),
    "padded": (_padded, {}),
    "gaps_declared": (_gaps, {"pad_between_seqs": True}),
    "gaps_detected": (_gaps, {}),
}
# cuDNN rounds the rate to sixteenths. No sequence is longer than a value has channels.
_dropping = Core(attention_dropout=0.125)
DROPOUT = {
    "unmasked": (_dropping, replace(_unmasked, queries=Batch("bshd", (64,) * 4))),
    "causal": (replace(_dropping, attention_dropout=0.5), _causal),
    "packed": (_dropping, replace(_packed, queries=Batch("thd", (64, 9, 50, 37)))),
}

each_backend = pytest.mark.parametrize("backend", BACKENDS)
in_bf16 = pytest.mark.parametrize("precision", [BF16])


@pytest.mark.parametrize(
    ("case", "precision"),
    [
        pytest.param(*case.values, precision, id=f"{case.id}-{precision}", marks=marks)
        for case in named(CALLS, *IN_EVERY_PRECISION)
        for precision in ([BF16, FP16, FP32] if case.id in IN_EVERY_PRECISION else [BF16])
        for marks in [case.marks if precision == BF16 else pytest.mark.full]
    ],
)
@each_backend
@pytest.mark.filterwarnings("ignore:Relying on pointer-based detection")
def test_attention_call_is_exact_but_for_rounding(
    target: Parts,
    backend: str,
    case: tuple[Core, Call],
    precision: Precision,
    seed: int,
    expect: Expectations,
) -> None:
    core, call = case
    with target.attention_backend(backend):
        expect(*dot_product.compare(target, core, [call], precision, seed))


@in_bf16
@pytest.mark.parametrize("calls", named(SERIES, "masks"))
@pytest.mark.parametrize("backend", [pytest.param("default", marks=pytest.mark.full), *BACKENDS])
def test_attention_keeps_nothing_from_earlier_calls(
    target: Parts,
    backend: str,
    calls: list[Call],
    precision: Precision,
    seed: int,
    expect: Expectations,
) -> None:
    with target.attention_backend(backend):
        expect(*dot_product.compare(target, _grouped, calls, precision, seed))


@in_bf16
@each_backend
def test_attention_trains_after_inference_mode(
    target: Parts, backend: str, precision: Precision, seed: int, expect: Expectations
) -> None:
    step = AttentionPass.draw(_grouped, UNCACHED, precision, seed)
    with target.attention_backend(backend):
        module = dot_product.build(target, _grouped, UNCACHED).eval()
        leaves = step.leaves(target.device)
        with torch.inference_mode():
            step.forward(module, leaves)
        expect(*step.judge(step.backward(step.forward(module.train(), leaves), leaves)))


@pytest.mark.parametrize("precision", [BF16, pytest.param(CURRENT, marks=pytest.mark.full)])
@pytest.mark.parametrize("case", named(LAYERS, "packed"))
@each_backend
def test_layer_with_grouped_queries_and_rope_matches_the_reference(
    target: Parts,
    backend: str,
    case: tuple[Call, dict[str, object]],
    precision: Precision,
    seed: int,
    expect: Expectations,
) -> None:
    call, options = case
    with target.attention_backend(backend):
        expect(*layer.compare(target, call, precision, seed, **options))


@in_bf16
@pytest.mark.parametrize("case", named(DROPOUT, "unmasked"))
@each_backend
def test_attention_dropout_drops_at_its_rate_and_both_passes_alike(
    target: Parts,
    backend: str,
    case: tuple[Core, Call],
    precision: Precision,
    seed: int,
    expect: Expectations,
) -> None:
    torch.manual_seed(seed)
    with target.attention_backend(backend):
        expect(*dropout.compare(target, *case, precision, seed))


@in_bf16
@pytest.mark.parametrize("tracker_seed", named({"tracker": 2718, "no_tracker": None}, "tracker"))
@pytest.mark.parametrize(
    "recompute",
    [
        "reentrant",
        *(pytest.param(r, marks=pytest.mark.full) for r in ("not_reentrant", "core_attention")),
    ],
)
@each_backend
def test_recompute_repeats_attention_dropout(
    target: Parts,
    backend: str,
    recompute: str,
    tracker_seed: int | None,
    precision: Precision,
    seed: int,
    expect: Expectations,
) -> None:
    """Not bit for bit, as the fused backward kernels add in any order."""
    step = AttentionPass.draw(_dropping, _causal, precision, seed)
    with target.attention_backend(backend):
        plain = dropout.train(target, step, seed, tracker_seed)
        got = dropout.train(target, step, seed, tracker_seed, recompute)
    expect(*(judge_sum(name, [got[name]], [plain[name]], precision.dtype) for name in plain))


@in_bf16
@each_backend
def test_attention_dropout_draws_from_the_tracker(
    target: Parts, backend: str, precision: Precision, seed: int, expect: Expectations
) -> None:
    """Tensor-parallel ranks differ only in the tracker's seed, and must not drop alike."""
    step = AttentionPass.draw(_dropping, _causal, precision, seed)
    with target.attention_backend(backend):
        one, other = (dropout.train(target, step, seed, rank) for rank in (2718, 2719))
    why = "other masks move a result by about a tenth or more, and rounding by under a hundredth"
    for name, tensor in one.items():
        distance = (other[name] - tensor).float().norm() / tensor.float().norm()
        expect(Measure(f"{name}, distance between ranks", distance.item(), why, low=0.03, best=0.3))

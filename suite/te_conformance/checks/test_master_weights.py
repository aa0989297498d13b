"""Master weights find their way back into quantized parameters, and into the next pass."""

from dataclasses import replace

import pytest
import torch

from te_conformance.checks.marks import uses
from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Expectations, Measure
from te_conformance.judge.updates import judge_quantized
from te_conformance.spec import (
    BLOCK_SCALING,
    CURRENT,
    DELAYED,
    IN_BLOCKS,
    MXFP8,
    Precision,
    Recipe,
)
from te_conformance.targets.base import Parts
from te_conformance.workloads.update.master_weights import (
    MasterWeights,
    Shard,
    one_rank,
    write_shards,
    write_whole,
)
from te_conformance.workloads.update.stored_weights import StoredWeights
from te_conformance.workloads.update.updates import Setup, Updates

pytestmark = [pytest.mark.te, pytest.mark.fp8, pytest.mark.state, uses(Parts)]

SHAPES = {"whole_blocks": [(256, 128), (128, 256)], "partial_blocks": [(96, 160), (288, 96)]}
GAINS = [3.0, 0.125, 1.0]
"""Of the master weights in each step. A delayed scale saturates, and then is too small."""
UNUSUAL = [
    replace(DELAYED, recipe=Recipe("delayed", margin=2, amax_algo="most_recent")),
    replace(CURRENT, recipe=Recipe("current", power_2_scales=True)),
    replace(BLOCK_SCALING, recipe=Recipe("block_scaling", "HYBRID")),
]


def recipes(*quick: Precision) -> pytest.MarkDecorator:
    every = (DELAYED, CURRENT, *IN_BLOCKS)
    cases = [pytest.param(p, marks=[] if p in quick else [pytest.mark.full]) for p in every]
    return pytest.mark.parametrize("precision", cases)


@recipes(DELAYED, CURRENT, BLOCK_SCALING)
@pytest.mark.parametrize(
    ("shapes", "transposes"),
    [
        ("whole_blocks", "remade"),
        pytest.param("partial_blocks", "remade", marks=pytest.mark.full),
        pytest.param("whole_blocks", "dropped", marks=pytest.mark.full),
    ],
)
def test_master_weights_reach_parameters_in_a_buffer(
    target: Parts,
    precision: Precision,
    shapes: str,
    transposes: str,
    seed: int,
    expect: Expectations,
) -> None:
    """As under Megatron's FP8 parameter gather."""
    stored = StoredWeights(target, precision, SHAPES[shapes], seed)
    with one_rank():
        masters = MasterWeights(target, stored.weights)
        measures = list(stored.judge(stored.initial, stored.scales(), "in the buffer"))
        for step, gain in enumerate(GAINS, 1):
            values, scales = [gain * stored.draw(w.shape) for w in stored.weights], stored.scales()
            for shard, value in zip(masters.shards, values, strict=True):
                shard.master.copy_(shard.of(value))
            masters.write_back(manual=transposes == "remade")
            measures += stored.judge([v.to(stored.dtype) for v in values], scales, f"step {step}")
    expect(*measures)


@pytest.mark.parametrize(
    ("shapes", "precision"),
    [
        ("whole_blocks", MXFP8),
        *(pytest.param("partial_blocks", p, marks=pytest.mark.full) for p in (MXFP8, *UNUSUAL)),
    ],
)
def test_master_weights_reach_parameters_in_place(
    target: Parts, precision: Precision, shapes: str, seed: int, expect: Expectations
) -> None:
    stored = StoredWeights(target, precision, SHAPES[shapes], seed)
    measures = list(stored.judge(stored.initial, stored.scales(), "at first"))
    for step, gain in enumerate(GAINS, 1):
        values, scales = [gain * stored.draw(w.shape) for w in stored.weights], stored.scales()
        write_whole(target, stored.weights, values)
        measures += stored.judge([v.to(stored.dtype) for v in values], scales, f"step {step}")
    expect(*measures)


@recipes(CURRENT, BLOCK_SCALING)
def test_a_shard_is_cast_into_its_place(
    target: Parts, precision: Precision, seed: int, expect: Expectations
) -> None:
    """A rank may own nothing, or a stretch that starts and ends inside a row and a block."""
    stored = StoredWeights(target, precision, [(128, 128), (256, 384)], seed)
    nothing = [Shard(weight, 0, torch.empty(0)) for weight in stored.weights]
    write_shards(target, nothing)

    master, stretch = torch.zeros(256, 384), slice(64 * 101, 64 * 1403)
    master.view(-1)[stretch] = stored.draw(master.shape).view(-1)[stretch]
    shard = Shard(stored.weights[1], stretch.start, master.view(-1)[stretch].to(target.device))
    write_shards(target, [nothing[0], shard])
    got = torch.zeros_like(master)  # The rest is for the gather to fill.
    got.view(-1)[stretch] = shard.of(stored.weights[1].detach().float()).cpu()
    scale, master = stored.scales()[1], master.to(stored.dtype)
    expect(judge_quantized("stored weight", got, master, stored.recipe, scale, "in the shard"))


@recipes(CURRENT)
def test_master_weights_start_from_the_unquantized_values(
    target: Parts, precision: Precision, seed: int, expect: Expectations
) -> None:
    shapes = SHAPES["whole_blocks"]
    stored = StoredWeights(target, precision, shapes, seed, preserve_high_precision_init_val=True)
    with one_rank():
        shards = MasterWeights(target, stored.weights).shards
    for shard, weight, initial in zip(shards, stored.weights, stored.initial, strict=True):
        expect(equal("master weight", shard.master, shard.of(initial), "it was never quantized"))
        kept = weight.get_high_precision_init_val() is not None
        expect(Measure("copies on the host", kept, "clearing frees the memory", high=0))


@pytest.mark.filterwarnings("ignore:A function call.aten.empty_like")
@recipes(DELAYED, CURRENT)
def test_fused_adam_updates_quantized_parameters(
    target: Parts, precision: Precision, seed: int, expect: Expectations
) -> None:
    """As with FSDP2 or no trainer. The optimizer keeps the master weights, and casts from FP32."""
    stored = StoredWeights(target, precision, SHAPES["partial_blocks"], seed)
    measures = list(stored.judge(stored.initial, stored.scales(), "at first"))
    setup = Setup("masters", precision, {"master_weights": True})
    run = Updates(target, setup, [stored.weights], seed)
    for step in (1, 2, 3):
        if step == 3:
            run.resume()
        scales = stored.scales()
        run.step()
        masters = [state["weight"].float() for state in run.states]
        measures += stored.judge(masters, scales, f"step {step}")
    # A stale transpose, which many releases have, must not hide other bugs in the message.
    expect(*run.measures, *sorted(measures, key=lambda measure: "backward" in measure.subject))

"""Distributed training: ranks agree on their scales, and match a single-process run."""

from collections.abc import Iterator
from dataclasses import replace

import pytest
import torch

from te_conformance.checks.marks import uses
from te_conformance.judge.exactly import all_equal, equal
from te_conformance.judge.measure import Expectations
from te_conformance.machine.description import Machine
from te_conformance.reference import scaling
from te_conformance.reference.formats import E4M3, E5M2
from te_conformance.spec import BF16, CURRENT, DELAYED, Linear, Precision
from te_conformance.targets.base import Target
from te_conformance.workloads import on_ranks, problems
from te_conformance.workloads.problems import Data
from te_conformance.workloads.ranks import WORLD, Ranks
from te_conformance.workloads.training_stack import PARTS, TrainingStack

pytestmark = [pytest.mark.distributed, pytest.mark.fp8, uses(Linear)]


@pytest.fixture(scope="module")
def ranks(machine: Machine, plugins: list[str]) -> Iterator[Ranks]:
    gpu = machine.gpu
    # In exclusive-process mode, no rank can open the GPU that pytest holds.
    started = Ranks("cuda" if gpu else "cpu", plugins, first_gpu=int(bool(gpu and gpu.exclusive)))
    yield started
    started.close()


@pytest.mark.parametrize("precision", [DELAYED])
def test_every_rank_scales_by_the_largest_amax_of_all(
    target: Target, ranks: Ranks, precision: Precision, seed: int, expect: Expectations
) -> None:
    first, second = ranks.run(on_ranks.train, target.name, precision, seed)
    expect(
        *all_equal(second, first, "amax is reduced over all ranks before the scales are updated")
    )

    stack, last = TrainingStack(target, precision, seed), len(PARTS) - 1
    for name, format, field in (("0.input", E4M3, "x"), (f"{last}.gradient", E5M2, "dy")):
        model = scaling.DelayedScale(format, margin=0, length=16, algo="max")
        for indices in zip(*map(on_ranks.batches, range(WORLD)), strict=True):
            model.observe(max(scaling.amax(getattr(stack.batch(i), field)) for i in indices))
        why = "the reduction is a maximum"
        expect(
            equal(f"{name} history", first[f"{name} history"], torch.tensor(model.history), why),
            equal(f"{name} scale", first[f"{name} scale"], torch.tensor(model.scale), why),
        )


@pytest.mark.parametrize("precision", [BF16, DELAYED, CURRENT])
def test_ddp_gradients_are_the_mean_of_each_rank_alone(
    target: Target, ranks: Ranks, precision: Precision, seed: int, expect: Expectations
) -> None:
    first, second = ranks.run(on_ranks.gradients, target.name, precision, seed, False)
    wanted = {name: first[name] / 2 + second[name] / 2 for name in first}
    for got in ranks.run(on_ranks.gradients, target.name, precision, seed, True):
        expect(*all_equal(got, wanted, "a sum of two terms is the same in any order"))


@pytest.mark.parametrize("precision", [DELAYED, CURRENT])
def test_every_rank_resumes_from_one_checkpoint(
    target: Target, ranks: Ranks, precision: Precision, seed: int, expect: Expectations
) -> None:
    uninterrupted = ranks.run(on_ranks.resume, target.name, precision, seed, False)
    resumed = ranks.run(on_ranks.resume, target.name, precision, seed, True)
    for got, wanted in zip(resumed, uninterrupted, strict=True):
        expect(*all_equal(got, wanted, "ranks share their scales, so one checkpoint serves all"))


@pytest.mark.te
@pytest.mark.parametrize("sequence", [False, True], ids=["tensor", "sequence"])
@pytest.mark.parametrize("mode", ["column", "row"])
@pytest.mark.parametrize("precision", [BF16, DELAYED, CURRENT])
def test_a_sharded_linear_equals_the_whole(
    target: Target,
    ranks: Ranks,
    precision: Precision,
    mode: str,
    sequence: bool,
    seed: int,
    expect: Expectations,
) -> None:
    whole = problems.draw(Linear(256, 192, "off"), precision.dtype, (64, 4), Data(), seed)
    by_rank = torch.tensor([1, 3], dtype=precision.dtype).repeat_interleave(32)[:, None, None]
    whole = replace(whole, x=whole.x * by_rank, dy=whole.dy * by_rank.flip(0))
    shards = ranks.run(on_ranks.sharded_linear, target.name, precision, whole, mode, sequence)
    for rank in range(WORLD):
        got = on_ranks.assemble(shards, on_ranks.shard_axes(mode, sequence), rank)
        expect(*whole.judge(got, precision))

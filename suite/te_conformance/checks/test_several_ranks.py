"""Distributed training: ranks agree on their scales, and match a single-process run."""

from dataclasses import replace
from itertools import product
from typing import Any

import pytest
import torch

from te_conformance.checks.marks import uses
from te_conformance.judge.exactly import all_equal, equal
from te_conformance.judge.measure import Expectations
from te_conformance.judge.shards import with_first_miss_named
from te_conformance.judge.statistically import judge_tensor
from te_conformance.machine.description import Machine
from te_conformance.reference import scaling
from te_conformance.reference.arithmetic import Ideal
from te_conformance.reference.formats import E4M3, E5M2
from te_conformance.spec import BF16, CURRENT, DELAYED, Linear, Precision, Recipe
from te_conformance.spec.grid import Row
from te_conformance.spec.options import ATTENDING, LINEARS
from te_conformance.spec.recipes import BLOCK_SCALING, ROUND_TO_NEAREST
from te_conformance.targets.base import Parts, Target
from te_conformance.workloads.distributed import (
    data_parallel,
    on_ranks,
    other_device,
    parallel_modes,
    sharded_training,
)
from te_conformance.workloads.distributed.parallel_modes import Split
from te_conformance.workloads.distributed.ranks import WORLD, Ranks
from te_conformance.workloads.distributed.sharded_training import Te
from te_conformance.workloads.distributed.sharding import LAYERS, Sharding
from te_conformance.workloads.modules import problems
from te_conformance.workloads.modules.network import PARTS, SmallNetwork
from te_conformance.workloads.modules.problems import Data

pytestmark = [pytest.mark.distributed, pytest.mark.fp8, uses(Linear)]


@pytest.mark.parametrize("precision", [DELAYED])
def test_every_rank_scales_by_the_largest_amax_of_all(
    target: Target, ranks: Ranks, precision: Precision, seed: int, expect: Expectations
) -> None:
    first, second = ranks.run(on_ranks.train, target.name, precision, seed)
    expect(
        *all_equal(second, first, "amax is reduced over all ranks before the scales are updated")
    )

    network, last = SmallNetwork(target, precision, seed), len(PARTS) - 1
    for name, format, field in (("0.input", E4M3, "x"), (f"{last}.gradient", E5M2, "dy")):
        model = scaling.DelayedScale(format, margin=0, length=16, algo="max")
        for indices in zip(*map(on_ranks.batches, range(WORLD)), strict=True):
            model.observe(max(scaling.amax(getattr(network.batch(i), field)) for i in indices))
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


FULL = pytest.mark.full
MODES = ("column", "row")
SPLITS = [
    *(Split(m, mode) for m in (*LINEARS, "GroupedLinear", "ops.Linear") for mode in MODES),
    *(Split(m, mode, sequence=True) for m in (*LINEARS, "ops.Linear") for mode in MODES),
    *(Split(m, "both", sequence) for m in ATTENDING for sequence in (False, True)),
]
# Ranks would round stochastically in their own ways.
NVFP4_TO_NEAREST = Precision("bf16", Recipe("nvfp4", "E4M3", stochastic_rounding=False))
PER_TENSOR = [DELAYED, CURRENT]
QUANTIZED = [*PER_TENSOR, *ROUND_TO_NEAREST, NVFP4_TO_NEAREST]
EVERY = [BF16, *QUANTIZED]
QUICK = [
    (
        Sharding("rms_column", "sequence", ("is_first_microbatch", "fuse_wgrad_accumulation")),
        CURRENT,
    ),
    (Sharding("row", "sequence"), BLOCK_SCALING),
    (Sharding("norm_column", "fsdp"), CURRENT),
    (Sharding("column", "fsdp", ("quantized_model_init",)), CURRENT),
]


def cases(split: Any, rows: list[tuple[str, str, list[Precision]]]) -> list[Any]:
    """A row is layers, options and precisions."""
    found = [
        (Sharding(layer, split, tuple(options.split())), precision)
        for layers, options, precisions in rows
        for layer in layers.split()
        for precision in precisions
    ]
    return [pytest.param(*case, marks=[] if case in QUICK else FULL) for case in found]


TENSOR_PARALLEL = [
    ("norm_column row mlp", "", EVERY),
    ("pair", "checkpoint", [BF16, CURRENT]),
]
SEQUENCE_PARALLEL = [
    (" ".join(LAYERS), "", EVERY),
    ("rms_column row", "is_first_microbatch fuse_wgrad_accumulation", EVERY),
    ("rms_column row", "checkpoint", QUANTIZED),
    ("norm_column row", "no_grad", QUANTIZED),
    ("norm_column column", "frozen:matrices", [CURRENT, *ROUND_TO_NEAREST]),
    ("norm_column", "return_layernorm_output", EVERY),
    ("norm_column", "return_layernorm_output_gathered", EVERY),
    ("mlp", "return_layernorm_output_gathered", [BF16, CURRENT, *ROUND_TO_NEAREST]),
    ("column row", "save_original_input", QUANTIZED[1:]),
    ("norm_column column row", "short", QUANTIZED[2:]),  # Scales are padded, or blocks cut.
]
FSDP = [
    ("norm_column column", "", EVERY),
    ("mlp", "device:meta", [BF16, CURRENT]),
    ("column", "quantized_model_init", PER_TENSOR),
    ("norm_column", "quantized_model_init device:meta", QUANTIZED),
    ("column", "quantized_model_init device:meta no_reshard", QUANTIZED),
    ("column", "quantized_model_init device:meta uneven", [CURRENT, NVFP4_TO_NEAREST]),
    ("column", "quantized_model_init device:meta no_reshard no_grad", QUANTIZED),
    # Under delayed scaling, FusedAdam gives no sound one-rank run to compare with.
    ("column", "quantized_model_init device:meta FusedAdam", QUANTIZED[1:]),
]


@pytest.mark.te
@uses(Parts)
@pytest.mark.parametrize(
    ("sharding", "precision"),
    [
        *cases("tensor", TENSOR_PARALLEL),
        *cases("sequence", SEQUENCE_PARALLEL),
        *cases("fsdp", FSDP),
    ],
)
def test_sharded_training_equals_one_rank(
    target: Te,
    ranks: Ranks,
    sharding: Sharding,
    precision: Precision,
    seed: int,
    expect: Expectations,
) -> None:
    expect(*sharded_training.compare(target, ranks, sharding, precision, seed))


@pytest.mark.te
@uses(Parts)
@pytest.mark.parametrize("manual", [True, pytest.param(False, marks=FULL)], ids=["manual", "lazy"])
@pytest.mark.parametrize(
    "precision", [pytest.param(p, marks=[] if p == CURRENT else FULL) for p in QUANTIZED]
)
def test_gathered_fp8_parameters_equal_one_ranks(
    target: Parts, ranks: Ranks, precision: Precision, manual: bool, seed: int, expect: Expectations
) -> None:
    alone, together = (
        ranks.run(data_parallel.gathered_parameters, target.name, precision, seed, owners, manual)
        for owners in (1, WORLD)
    )
    steps = data_parallel.WEIGHT_MAGNITUDES
    for name, master in data_parallel.master_values(precision, seed, steps[-1]).items():
        if master.dim() == 2:
            got, exact = alone[0][f"step {len(steps)}, {name}"], master.double()
            ideal = Ideal(precision).quantize("weight", exact)
            expect(*judge_tensor(f"one rank, {name}", got, exact, ideal, quantized=True))
    why = "a weight is cast with the amax of all its shards, whoever owns them"
    expect(
        *with_first_miss_named(
            equal(f"rank {rank}, {name}", together[rank][name], alone[rank][name], why)
            for name in alone[0]
            for rank in range(WORLD)
        )
    )


@pytest.mark.te
@uses(Parts)
@pytest.mark.parametrize(
    "sharing",
    ["shared+own", *(pytest.param(s, marks=FULL) for s in ("own+shared", "unreduced+shared"))],
)
@pytest.mark.parametrize("region", ["fp8_autocast", pytest.param("autocast", marks=FULL)])
@pytest.mark.parametrize("precision", [DELAYED])
def test_amax_is_reduced_over_its_group_alone(
    target: Parts,
    ranks: Ranks,
    precision: Precision,
    region: str,
    sharing: str,
    seed: int,
    expect: Expectations,
) -> None:
    kinds = sharing.split("+")
    got = ranks.run(data_parallel.scales_in_groups, target.name, precision, seed, region, kinds)
    operands = (("input", E4M3, "x"), ("gradient", E5M2, "dy"))
    for (layer, kind), (operand, format, field), rank in product(
        enumerate(kinds), operands, range(WORLD)
    ):
        model = scaling.DelayedScale(format, margin=0, length=data_parallel.HISTORY, algo="max")
        group = range(WORLD) if kind == "shared" else [rank]
        for step in range(data_parallel.STEPS):
            seen = (data_parallel.amax_problem(layer, step, r, precision, seed) for r in group)
            model.observe(max(scaling.amax(getattr(batch, field)) for batch in seen))
            name, why = f"step {step}, {layer}.{operand} scale", f"this layer's amax is {kind}"
            expect(equal(f"rank {rank}, {name}", got[rank][name], torch.tensor(model.scale), why))


@FULL
@pytest.mark.te
@uses(Parts)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", [BF16])
@pytest.mark.parametrize("split", SPLITS, ids=str)
def test_every_parallel_mode_equals_one_rank(
    target: Parts, ranks: Ranks, split: Split, precision: Precision, seed: int, expect: Expectations
) -> None:
    expect(*parallel_modes.compare(target, ranks, split, seed))


@FULL
@pytest.mark.te
@uses(Parts)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", [BF16])
@pytest.mark.parametrize(
    "split", [s for s in SPLITS if not s.sequence and s.module != "ops.Linear"], ids=str
)
def test_a_parameter_is_marked_as_it_is_split(
    target: Parts, ranks: Ranks, split: Split, precision: Precision, expect: Expectations
) -> None:
    expect(*parallel_modes.judge_marks(target, ranks, split))


@FULL
@pytest.mark.te
@pytest.mark.only_on("cuda")
@uses(Parts)
@pytest.mark.parametrize(
    "layer", [Row(m, "bf16") for m in (*LINEARS, "GroupedLinear")] + [Row("Linear", "current")]
)
def test_a_module_runs_on_a_gpu_that_is_not_current(
    target: Parts, ranks: Ranks, machine: Machine, layer: Row, seed: int, expect: Expectations
) -> None:
    if machine.gpu and machine.gpu.exclusive:
        pytest.skip("in exclusive-process mode, a rank cannot open another rank's GPU")
    here, there = (
        ranks.run(other_device.passes, target.name, layer, seed, e) for e in (False, True)
    )
    expect(*all_equal(there[0], here[1], "it is the same GPU, and only the current one differs"))

"""Repeated runs are bitwise deterministic and do not leak memory."""

from collections.abc import Callable
from dataclasses import replace

import pytest
import torch
from torch import Tensor

from te_conformance.checks.marks import uses
from te_conformance.judge.exactly import all_equal, equal
from te_conformance.judge.measure import Expectations, Measure
from te_conformance.machine import memory
from te_conformance.spec import BF16, CURRENT, DELAYED, Linear, Precision, TransformerLayer
from te_conformance.spec.grid import PRECISIONS, Row
from te_conformance.spec.recipes import BLOCK_RECIPES
from te_conformance.targets.base import Parts, Recompute, Target
from te_conformance.workloads.grid.training import Training
from te_conformance.workloads.modules import problems
from te_conformance.workloads.modules.network import NetworkBuilder, SmallNetwork
from te_conformance.workloads.modules.problems import Data

pytestmark = [pytest.mark.state, pytest.mark.fp8, uses(Linear)]

WHY = "these kernels are deterministic; a difference is a race, stale memory or a defective card"
# Between them they run every kernel of the grid's modules.
POISONED = ("Linear", "GroupedLinear", "TransformerLayer", "ops.Sequential")
REPEATING = [Row("Linear", name).precision for name in BLOCK_RECIPES]  # Rounded to nearest.


@pytest.mark.parametrize("precision", [BF16, DELAYED, CURRENT])
def test_training_repeats_from_a_seed(
    new_network: NetworkBuilder, precision: Precision, expect: Expectations
) -> None:
    expect(*all_equal(new_network().train(range(4)), new_network().train(range(4)), WHY))


@pytest.mark.parametrize(
    "precision",
    [
        *(DELAYED, CURRENT),
        *(pytest.param(p, marks=[pytest.mark.full, pytest.mark.te]) for p in (BF16, *REPEATING)),
    ],
)
@pytest.mark.parametrize(
    ("side", "repeats"),
    [
        pytest.param(128, 200, marks=pytest.mark.only_on("cpu")),
        pytest.param(2048, 50, marks=pytest.mark.only_on("cuda")),  # Fills every SM.
        pytest.param(1024, 2000, marks=[pytest.mark.only_on("cuda"), pytest.mark.full]),
    ],
)
def test_a_linear_gives_the_same_bits_every_time(
    target: Target, precision: Precision, side: int, repeats: int, seed: int, expect: Expectations
) -> None:
    problem = problems.draw(Linear(side, side), precision.dtype, (side,), Data(), seed)
    module = target.build(problem.spec, problem.weights)
    problem = replace(problem, x=problem.x.to(target.device), dy=problem.dy.to(target.device))
    problem.run(target, module, precision.recipe)
    wanted = problem.run_on_device(target, module, precision.recipe)
    for _ in range(repeats):
        got = problem.run_on_device(target, module, precision.recipe)
        if not all(torch.equal(got[name], wanted[name]) for name in wanted):
            break
    expect(*all_equal(got, wanted, WHY))


@pytest.mark.parametrize("precision", [BF16, CURRENT])
@uses(TransformerLayer)
def test_a_layer_does_not_read_memory_that_it_never_wrote(
    target: Target, precision: Precision, seed: int, expect: Expectations
) -> None:
    spec = TransformerLayer(128, 256, heads=2, mask="padding_causal")
    problem = problems.draw(spec, precision.dtype, (64, 4), Data(), seed)
    with memory.poisoned(fill=False):
        wanted = problem.run_after_warmup(target, precision.recipe)["output"]
    with memory.poisoned():
        got = problem.run_after_warmup(target, precision.recipe)
    nans = sum(int(tensor.isnan().sum()) for tensor in got.values())
    expect(equal("output", got["output"], wanted, WHY), Measure("NaNs", nans, WHY, high=0))


@pytest.mark.te
@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@uses(Parts)
@pytest.mark.parametrize(
    "layer", [Row(module, recipe) for module in POISONED for recipe in PRECISIONS]
)
def test_no_kernel_reads_its_outputs_or_its_workspace(
    target: Parts, layer: Row, seed: int, expect: Expectations
) -> None:
    with target.repeatable({}), memory.poisoned(fill=False):
        wanted = Training(target, layer, seed).run().tensors
        with memory.poisoned(), target.poisoned_workspaces():
            got = Training(target, layer, seed).run().tensors
    expect(*all_equal(got, wanted, "what fresh memory held must not matter"))


@pytest.mark.parametrize("precision", [DELAYED, CURRENT])
def test_memory_and_checkpoints_do_not_grow(
    target: Target, new_network: NetworkBuilder, precision: Precision, expect: Expectations
) -> None:
    def train_and_evaluate(network: SmallNetwork) -> None:
        network.step(0)
        network.evaluate(1)

    expect(*growth(target, new_network, train_and_evaluate))


@pytest.mark.te
@pytest.mark.parametrize("precision", [DELAYED])
def test_memory_and_checkpoints_do_not_grow_under_recompute(
    target: Recompute, new_network: NetworkBuilder, precision: Precision, expect: Expectations
) -> None:
    def train_and_evaluate(network: SmallNetwork) -> None:
        def forward(x: Tensor) -> Tensor:
            with target.autocast(precision.recipe):
                return target.checkpoint(network.model, x)

        network.step(0, forward)
        network.evaluate(1, forward)

    expect(*growth(target, new_network, train_and_evaluate))


def growth(
    target: Target, new_network: NetworkBuilder, step: Callable[[SmallNetwork], None]
) -> list[Measure]:
    def after(steps: int) -> tuple[int, int]:
        networks: list[SmallNetwork] = []

        def run() -> None:
            networks.append(new_network())
            for _ in range(steps):
                step(networks[0])

        target.reset()
        return memory.usage(run, target.device).kept, len(networks[0].save())

    after(1)  # Workspaces are created once in a process.
    (memory_early, saved_early), (memory_late, saved_late) = after(3), after(9)
    why = "a step's allocations are freed by the end of the next step"
    pickles = "a checkpoint holds one step's state; its pickles vary by a few bytes"
    return [
        Measure("bytes gained in six steps", memory_late - memory_early, why, high=0),
        Measure(
            "checkpoint bytes gained in six steps", saved_late - saved_early, pickles, high=512
        ),
    ]

"""TE's fused cross entropy gives the loss and the gradient of the plain formula."""

from dataclasses import replace

import pytest
import torch

from te_conformance.checks.compiling import skip_without_a_compiler
from te_conformance.checks.marks import uses
from te_conformance.judge.measure import Expectations
from te_conformance.machine.description import Machine
from te_conformance.spec import BF16, FP32, Precision
from te_conformance.targets.base import Parts
from te_conformance.workloads.distributed.ranks import Ranks
from te_conformance.workloads.language import loss
from te_conformance.workloads.language.loss import Loss

pytestmark = [pytest.mark.te, pytest.mark.fp8, pytest.mark.numerics, uses(Parts)]

LLAMA = 128256  # Four of the kernels' blocks, the last one partial.
MASKED = Loss("masked")
# A reduced loss has one incoming gradient, so a bug in handling many does not hide others.
_mean = Loss("mean", weights="mean")
SMOOTHED = replace(_mean, label="smoothed", smoothing=0.1, offset=3)
IGNORED = replace(_mean, label="ignored_mean", ignored=0.3)
LARGE = replace(_mean, label="large", scale=300, offset=-5000)
CONFIDENT = replace(_mean, confidence=14)
ARGMAX = Loss("argmax", 70002, (2, 2), scale=0.01, offset=1, options=(("return_argmax", True),))
CASES = [
    _mean,
    Loss("scaled_mean", weights="scaled_mean"),
    Loss("equal_weights", weights="equal"),
    Loss("summed", weights="expanded"),
    Loss("masked_transposed", weights="transposed"),
    Loss("masked_smoothed", smoothing=0.2),
    SMOOTHED,
    IGNORED,
    replace(_mean, label="ignored_all", ignored=1),
    Loss("ignored", weights="equal", ignored=0.3, smoothing=0.1),
    Loss("ignored_padding", weights="equal", ignored=0.3, ignore_idx=0),
    LARGE,
    replace(_mean, label="tiny_vocabulary", vocabulary=3),
    replace(_mean, label="one_past_a_block", vocabulary=32769, tokens=(1, 4), smoothing=0.1),
    replace(_mean, label="gpt2", vocabulary=50257, tokens=(4, 1)),
    Loss("masked_llama", LLAMA, (2, 3), smoothing=0.1),
    replace(_mean, label="forbidden_end", forbidden=(900, 1000)),
    replace(_mean, label="forbidden_start", vocabulary=40000, tokens=(2, 2), forbidden=(0, 33000)),
    replace(_mean, label="logits_transposed", logits="transposed"),
    replace(_mean, label="logits_shifted", logits="shifted"),
    replace(_mean, label="logits_trimmed", logits="trimmed"),
    replace(_mean, label="logits_spaced", logits="spaced"),
    replace(_mean, label="labels_transposed", labels="transposed"),
    replace(_mean, label="labels_shifted", labels="shifted"),
    Loss("logits_kept", options=(("overwrite_input", False),)),
    Loss("logits_overwritten", options=(("overwrite_input", True),)),
    ARGMAX,
]


def at_full(*cases: Loss) -> list[object]:
    return [pytest.param(case, marks=pytest.mark.full) for case in cases]


@pytest.fixture(autouse=True)
def _triton(machine: Machine) -> None:
    skip_without_a_compiler(machine)


@pytest.mark.parametrize("precision", [BF16, pytest.param(FP32, marks=pytest.mark.full)])
@pytest.mark.parametrize("case", [MASKED, *at_full(*CASES)])
def test_cross_entropy_is_exact_but_for_rounding(
    target: Parts, case: Loss, precision: Precision, seed: int, expect: Expectations
) -> None:
    batch = loss.draw(case, precision.dtype, seed)
    expect(*loss.judge(batch, loss.run(target, batch)))


@pytest.mark.parametrize("precision", [BF16])
def test_cross_entropy_keeps_the_gradient_of_a_confident_token(
    target: Parts, precision: Precision, seed: int, expect: Expectations
) -> None:
    """It is the small difference between a probability and 1, so neither may be rounded first."""
    batch = loss.draw(CONFIDENT, precision.dtype, seed)
    expect(*loss.judge(batch, loss.run(target, batch), rounded_once=True))


@pytest.mark.full  # Starting the ranks takes longer than all the rest.
@pytest.mark.distributed
@pytest.mark.parametrize("precision", [BF16])
@pytest.mark.parametrize(
    "case", [MASKED, _mean, SMOOTHED, IGNORED, LARGE, ARGMAX, Loss("masked_llama", LLAMA)]
)
def test_cross_entropy_of_a_split_vocabulary_equals_the_whole(
    target: Parts,
    ranks: Ranks,
    case: Loss,
    precision: Precision,
    seed: int,
    expect: Expectations,
) -> None:
    target.part("parallel_cross_entropy", *case.arguments)  # A rank could not skip the check.
    batch = loss.draw(case, precision.dtype, seed)
    shards = ranks.run(loss.run_on_shard, target.name, batch)
    gradient = torch.cat([shard["grad(logits)"] for shard in shards], -1)
    for shard in shards:
        expect(*loss.judge(batch, shard | {"grad(logits)": gradient}))

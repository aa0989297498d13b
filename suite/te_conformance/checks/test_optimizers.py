"""FusedAdam and FusedSGD take the steps that their formulas say, element by element."""

from dataclasses import replace
from typing import Any

import pytest
import torch

from te_conformance.checks.marks import uses
from te_conformance.judge.measure import Expectations
from te_conformance.spec import BF16, FP16, FP32
from te_conformance.targets.base import Parts
from te_conformance.workloads.update.updates import Setup, Shapes, Updates

pytestmark = [pytest.mark.te, pytest.mark.fp8, pytest.mark.numerics, uses(Parts)]

CHUNK = 65536
"""One block of threads takes this many elements."""
SHAPES: Shapes = [[(3,), (CHUNK + 2051,), (33, 17)], [(1,), (64, 32), (515,)], [(128,), (7, 5)]]
SMALL: Shapes = [[(3,), (2051,), (33, 17)], *SHAPES[1:]]


def moments(first: torch.dtype, second: torch.dtype | None = None) -> dict[str, Any]:
    return {"exp_avg_dtype": first, "exp_avg_sq_dtype": second or first}


MASTERS: dict[str, Any] = {"master_weights": True}
REMAINDERS = MASTERS | {"store_param_remainders": True}
GRAPHED: dict[str, Any] = {"capturable": True}

# Megatron's default, where it keeps the master weights itself, and its precision-aware optimizer.
PLAIN = Setup("fp32", FP32)
LEAN = Setup("remainders_bf16_moments", BF16, REMAINDERS | moments(torch.bfloat16), torch.bfloat16)
MASTERED = Setup("masters", BF16, MASTERS, mixed=True)
CAPTURABLE = [
    Setup("capturable", FP32, GRAPHED),
    Setup("capturable_bf16", BF16, GRAPHED, mixed=True),
    Setup("capturable_masters", BF16, GRAPHED | MASTERS, mixed=True),
    Setup("capturable_bf16_moments", BF16, GRAPHED | MASTERS | moments(torch.bfloat16)),
]
ONE_FOR_EACH_KERNEL = [
    PLAIN,
    MASTERED,
    Setup("remainders", BF16, REMAINDERS, torch.float32, mixed=True),
    CAPTURABLE[0],
    CAPTURABLE[2],
]
SCALED = [
    Setup("fp16_masters", BF16, MASTERS | {"master_weight_dtype": torch.float16}, torch.float32),
    Setup("fp16_moments", BF16, MASTERS | moments(torch.float16), torch.float32),
    Setup("fp8_moments", BF16, MASTERS | moments(torch.uint8), torch.float32),
]
ADAM = [
    *ONE_FOR_EACH_KERNEL,
    *SCALED,
    LEAN,
    CAPTURABLE[1],
    CAPTURABLE[3],
    Setup("bf16", BF16, mixed=True),
    Setup("fp16", FP16),
    Setup("masters_of_fp16", FP16, MASTERS, mixed=True),
    Setup("remainders_of_fp16", FP16, REMAINDERS),  # They are for BF16 only, and have no effect.
    Setup("fp32_gradients", BF16, MASTERS, torch.float32),
    Setup("bf16_gradients", FP32, decoupled=torch.bfloat16),
    Setup("bf16_moments", FP32, moments(torch.bfloat16)),
    Setup("masters_bf16_moments", BF16, MASTERS | moments(torch.bfloat16), mixed=True),
    Setup("bf16_first_moment", BF16, REMAINDERS | moments(torch.bfloat16, torch.float32)),
    Setup("bf16_second_moment", BF16, MASTERS | moments(torch.float32, torch.bfloat16)),
]
OTHER_FORMULAS = [
    replace(setup, name=f"{setup}_{name}", options={**setup.options, option: False})
    for setup in ONE_FOR_EACH_KERNEL
    for name, option in {"l2": "adam_w_mode", "uncorrected": "bias_correction"}.items()
]
SGD, *OTHER_SGD = (
    Setup(name, precision, options, optimizer="FusedSGD")
    for name, precision, options in [
        ("sgd", FP32, {"momentum": 0.875}),
        ("sgd_without_momentum", FP32, {}),
        ("sgd_nesterov", FP32, {"momentum": 0.875, "nesterov": True}),
        ("sgd_dampened", FP32, {"momentum": 0.875, "dampening": 0.25, "wd_after_momentum": True}),
        ("sgd_fp16", FP16, {"momentum": 0.875}),
    ]
)
BF16_SGD = replace(SGD, name="sgd_bf16", precision=BF16)


def each(*setups: Setup, quick: tuple[Setup, ...] = (PLAIN,)) -> pytest.MarkDecorator:
    cases = [pytest.param(s, marks=[] if s in quick else [pytest.mark.full]) for s in setups]
    return pytest.mark.parametrize("setup", cases)


@each(*ADAM, *OTHER_FORMULAS, SGD, *OTHER_SGD, BF16_SGD, quick=(PLAIN, MASTERED, LEAN, SGD))
def test_an_optimizer_follows_its_formula(
    target: Parts, setup: Setup, seed: int, expect: Expectations
) -> None:
    run = Updates.of(target, setup, SHAPES, seed)
    run.step()
    run.step()
    expect(*run.measures)


@each(*ADAM, SGD, quick=(MASTERED, LEAN))
def test_an_optimizer_resumes_from_its_state(
    target: Parts, setup: Setup, seed: int, expect: Expectations
) -> None:
    run = Updates.of(target, setup, SMALL, seed)
    run.step()
    run.resume()
    run.step()
    run.resume(later=0 if setup is SGD else 100_000)
    run.step()
    expect(*run.measures)


@each(PLAIN, LEAN)
def test_any_ranks_groups_resume_an_optimizer(
    target: Parts, setup: Setup, seed: int, expect: Expectations
) -> None:
    """A sharded checkpoint keeps the groups of one rank, which may own nothing of some of them."""
    run, other_rank = (Updates.of(target, setup, s, seed) for s in (SMALL, [[], [(5,)], []]))
    for _ in range(3):
        run.step()
        other_rank.step()
    run.resume(settings_of=other_rank)
    run.step()
    expect(*other_rank.measures, *run.measures)


@each(*ONE_FOR_EACH_KERNEL, *SCALED, LEAN, SGD)
def test_a_parameter_without_a_gradient_is_left_alone(
    target: Parts, setup: Setup, seed: int, expect: Expectations
) -> None:
    """TE's Adam counts steps by group, so a step that a parameter misses still counts."""
    run = Updates.of(target, setup, SMALL, seed)
    for absent in ([0, 5], [1, 6, 7], []):
        run.step(absent=absent)
    expect(*run.measures)


@each(PLAIN, *SCALED, LEAN, SGD)
def test_a_gradient_of_zeros_is_a_gradient(
    target: Parts, setup: Setup, seed: int, expect: Expectations
) -> None:
    """An expert that no token chose has one."""
    run = Updates.of(target, setup, SMALL, seed)
    for zero in ([1, 4], [1, 2], []):
        run.step(zero=zero)
    expect(*run.measures)


@each(*ONE_FOR_EACH_KERNEL, SGD)
@pytest.mark.parametrize("place", ["inside", "last"])
def test_an_empty_parameter_does_not_disturb_the_others(
    target: Parts, setup: Setup, place: str, seed: int, expect: Expectations
) -> None:
    """FSDP2 gives a rank such shards."""
    shapes = [(0,), (5,), (9,), (0, 8), (33,), (7,), *[(0, 8)] * (place == "last")]
    run = Updates.of(target, setup, [shapes, [(0,)]], seed)
    run.step()
    run.step()
    expect(*run.measures)


@pytest.mark.parametrize(
    ("setup", "count"),
    [
        (PLAIN, 40),
        *(pytest.param(s, 50, marks=pytest.mark.full) for s in [*ONE_FOR_EACH_KERNEL[1:], SGD]),
        pytest.param(PLAIN, 1030, marks=pytest.mark.full),
    ],
)
def test_every_one_of_many_parameters_is_updated(
    target: Parts, setup: Setup, count: int, seed: int, expect: Expectations
) -> None:
    """A launch takes 30 to 48 tensors, and a call from Python up to 1024."""
    run = Updates.of(target, setup, [[(1 + index % 37,) for index in range(count)]], seed)
    run.step()
    expect(*run.measures)


@pytest.mark.only_on("cuda")
@each(PLAIN, LEAN, quick=())
@pytest.mark.parametrize("side", [1200])
def test_a_parameter_that_spans_two_launches_is_updated(
    target: Parts, setup: Setup, side: int, seed: int, expect: Expectations
) -> None:
    """A launch takes 320 chunks, and each of these parameters has 22."""
    run = Updates.of(target, setup, [[(side, side)] * 16], seed)
    run.step()
    expect(*run.measures)


@pytest.mark.only_on("cuda")
@each(*CAPTURABLE, quick=(CAPTURABLE[2],))
def test_a_captured_step_follows_the_count_and_the_learning_rate(
    target: Parts, setup: Setup, seed: int, expect: Expectations
) -> None:
    run = Updates.of(target, setup, SMALL, seed)
    run.step()
    run.capture()
    for _ in range(3):
        run.step()
    expect(*run.measures)


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop passing itself")
@each(PLAIN, CAPTURABLE[0], quick=(CAPTURABLE[0],))
@pytest.mark.parametrize("when", ["second", pytest.param("first", marks=pytest.mark.full)])
def test_a_step_that_overflows_is_not_taken_or_counted(
    target: Parts, setup: Setup, when: str, seed: int, expect: Expectations
) -> None:
    run = Updates.of(target, setup, SMALL, seed)
    run.scale_loss()
    for step in ("first", "second", "third", "fourth"):
        run.step(overflow=step == when)
    expect(*run.measures)

"""FP32 master weights and FP16 loss scaling work around FP8 GEMMs."""

import pytest
import torch

from te_conformance.checks.marks import uses
from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Expectations, Measure
from te_conformance.judge.modules import judge_module
from te_conformance.spec import CURRENT, DELAYED, Linear, Precision, Recipe
from te_conformance.targets.base import Amp
from te_conformance.workloads.modules import problems
from te_conformance.workloads.modules.problems import Data, Problem

pytestmark = [pytest.mark.state, uses(Linear, Amp)]

LINEAR = Linear(128, 128)
# 100 times smaller than a typical weight's BF16 ULP, so only FP32 weights keep the update.
TINY_UPDATE = 4e-6


class Mastered(torch.nn.Module):
    """A module with FP32 parameters that computes in the problem's dtype."""

    def __init__(self, target: Amp, problem: Problem) -> None:
        super().__init__()
        masters = {name: weight.float() for name, weight in problem.weights.items()}
        self.inner, self.amp = target.build(problem.spec, masters), target.amp

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with self.amp(x.dtype):
            return self.inner(x)

    def gradients(self, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        named = self.inner.named_parameters()
        return {f"grad({name})": p.grad.to(dtype) for name, p in named if p.grad is not None}


@pytest.mark.parametrize("precision", [DELAYED, CURRENT])
def test_fp32_master_weights_get_fp8_gradients_and_keep_tiny_updates(
    target: Amp, precision: Precision, seed: int, expect: Expectations
) -> None:
    problem = problems.draw(LINEAR, precision.dtype, (128,), Data(), seed)
    module = Mastered(target, problem)
    optimizer = torch.optim.Adam(module.parameters(), lr=TINY_UPDATE)
    for _ in range(2):
        got = problem.run(target, module, precision.recipe)
    expect(*judged(problem, precision, got | module.gradients(precision.dtype)))

    optimizer.step()
    weight = module.inner.get_parameter("weight")
    moved = (weight.detach().cpu() - problem.weights["weight"]).abs().median().item() / TINY_UPDATE
    why = "Adam's first step moves each weight by the learning rate, if it is kept in FP32"
    expect(Measure("update over learning rate", moved, why, low=0.95, high=1.05, best=1))
    moment = optimizer.state[weight]["exp_avg"]
    expect(
        Measure(
            "bits of optimizer state",
            moment.itemsize * 8,
            "Adam's state has the dtype of the FP32 master weights",
            low=32,
            best=32,
        )
    )


@pytest.mark.parametrize(
    "precision",
    [Precision("fp16", Recipe(scaling, history=4)) for scaling in ("delayed", "current")],
)
def test_loss_scaling_skips_an_overflow_and_recovers(
    target: Amp, precision: Precision, seed: int, expect: Expectations
) -> None:
    problem = problems.draw(LINEAR, precision.dtype, (128,), Data(), seed)
    module = Mastered(target, problem)
    weight = module.inner.get_parameter("weight")
    x, dy = problem.x.to(target.device), problem.dy.to(target.device)
    optimizer = torch.optim.SGD(module.parameters(), lr=1e-7)
    scaler = torch.amp.GradScaler(target.device.type, init_scale=2.0**18)

    def step() -> None:
        optimizer.zero_grad()
        with target.autocast(precision.recipe):
            loss = (module(x).float() * dy).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    step()
    why = "a gradient of 2^18 overflows FP16, and the cast to FP8 must not hide that"
    expect(equal("weight after an overflow", weight, problem.weights["weight"], why))
    # Each overflow halves the loss scale, and then the infinite amax has to leave the history.
    for _ in range(20):
        step()
    why = "weight gradients here are under 2^6, so FP16 holds them from a loss scale of 2^10 down"
    expect(Measure("loss scale", scaler.get_scale(), why, low=2**9, high=2**11, best=2**10))
    expect(*judged(problem, precision, module.gradients(precision.dtype)))


def judged(problem: Problem, precision: Precision, got: dict[str, torch.Tensor]) -> list[Measure]:
    exact = {name: t for name, t in problem.exact.items() if name in got}
    return judge_module(problem.spec, precision, got, exact, problem.ideal(precision))

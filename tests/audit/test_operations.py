"""Models built from te.ops."""

from importlib import import_module

import pytest
import torch
from audited import WIDTH, batches, fresh, kinds, loss, needs_te, plan_of
from torch import nn

from te_conformance import spec
from te_conformance.audit import Budget, Guard, Watch, apply, make_plan, verify

pytestmark = needs_te


@pytest.fixture
def ops():
    fresh("te")
    torch.manual_seed(0)
    return import_module("transformer_engine.pytorch.ops")


@pytest.fixture
def mlp(ops):
    return ops.Sequential(
        ops.RMSNorm(WIDTH, device="cpu"),
        ops.Linear(WIDTH, 2 * WIDTH, device="cpu"),
        ops.SwiGLU(),
        ops.BasicLinear(WIDTH, WIDTH, device="cpu"),
    )


def test_watches_the_operations_under_the_models_own_recipe(mlp):
    target = fresh("te")
    with Watch(mlp) as watch:
        for x in batches(2):
            with target.autocast(spec.DELAYED.recipe):
                value = loss(mlp, x)
            value.backward()
            watch.step()
    flops = {name: record.flops for name, record in watch.layers.items()}
    assert flops == {"1": 2 * 128 * 2 * WIDTH**2, "3": 2 * 128 * WIDTH**2}
    assert watch.fp8_share == 1
    for operand, (first, second) in watch.layers["1"].readings.items():
        assert second.scale == pytest.approx({"gradient": 57344}.get(operand, 448) / first.amax)
    assert "forward" not in vars(mlp)


def test_each_operation_runs_as_planned_inside_an_fp8_autocast(mlp):
    target, plan = fresh("te"), plan_of({"1": "fp32", "3": "fp8_current"}, on="output", limit=0.06)

    def in_fp8(model, x):
        with target.autocast(spec.CURRENT.recipe):
            return loss(model, x)

    got = verify(mlp, batches(1), in_fp8, plan)
    assert (got.passed, got.fp8_share) == (True, pytest.approx(1 / 3))
    assert verify(mlp, batches(1), in_fp8, plan, as_is=True).astray == ["1"]


def test_plans_and_guards_the_operations(mlp):
    plan = make_plan(mlp, batches(2), loss, Budget(on="gradients", limit=0.3), scaling="delayed")
    assert plan.precisions == {"1": "fp8_delayed", "3": "fp8_delayed"}
    with Guard(mlp, plan) as guard:
        guard.step(loss(mlp, batches(1)[0] * torch.inf))
    assert guard.precisions == {"1": "bf16", "3": "bf16"}
    assert "forward" not in vars(mlp)


class Grouped(nn.Module):
    def __init__(self, ops):
        super().__init__()
        grouped = ops.GroupedLinear(2, WIDTH, WIDTH, device="cpu")
        self.block = ops.Sequential(ops.MakeExtraOutput(), grouped, ops.AddExtraInput())

    def forward(self, x):
        y, extra = self.block(x, torch.tensor([16, 48]), x.flip(0))
        return y + 2 * extra


def test_extra_inputs_and_outputs_reach_the_right_operation(ops):
    if not hasattr(ops, "GroupedLinear"):
        pytest.skip("this TE has no ops.GroupedLinear")
    model, [x] = Grouped(ops), batches(1)
    x[20, 3] = 1e7
    fused = model(x)
    with apply(model, plan_of({"block.1": "fp32"})), Watch(model) as watch:
        errors = (model(x) - fused).norm(dim=1) / fused.norm(dim=1)
    assert errors.max() < 2**-10  # TE multiplies in TF32.
    assert kinds(watch.layers) == {"block.1": {("outliers", "group1_input")}}

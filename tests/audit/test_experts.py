"""A GroupedLinear is one layer, whose groups each have their own operands and scales."""

import pytest
import torch
from audited import WIDTH, batches, fresh, kinds, loss, module_of, on_each_target, plan_of
from torch import nn

from te_conformance import spec
from te_conformance.audit import Budget, Guard, Watch, apply, make_plan, verify

pytestmark = on_each_target


class Experts(nn.Module):
    def __init__(self, target, rows):
        super().__init__()
        self.rows = list(rows)
        self.experts = module_of(target, spec.GroupedLinear(WIDTH, WIDTH, rows))

    def forward(self, x):
        return self.experts(x, m_splits=self.rows)


def test_each_groups_amaxes_are_those_that_the_target_records(target):
    target = fresh(target)
    model = Experts(target, (16, 0, 32, 16))
    with Watch(model) as watch:
        for x in batches(2):
            with target.autocast(spec.DELAYED.recipe):
                value = loss(model, x)
            value.backward()
            watch.step()
    record, states = watch.layers["experts"], target.scaling_state(model.experts)
    got = {operand: history[-1].amax for operand, history in record.readings.items()}
    assert got == {name: s.history[-1].item() for name, s in states.items() if "1" not in name}
    assert (len(got), record.ran_fp8, record.flops) == (9, True, 2 * 2 * 64 * WIDTH**2)


def test_names_the_group_with_outliers(target):
    model, x = Experts(fresh(target), (16, 32, 16)), batches(1)[0]
    x[:16] *= 1e6  # A louder group has its own scale, and harms no other.
    x[20, 3] = 1e6
    with Watch(model) as watch:
        model(x)
    assert kinds(watch.layers) == {"experts": {("outliers", "group1_input")}}


@pytest.mark.parametrize("scaling", ["current", "delayed"])
def test_plans_and_pads_groups_of_any_size(target, scaling):
    model = Experts(fresh(target), (5, 0, 40, 19))
    plan = make_plan(model, batches(2), loss, Budget(on="output", limit=0.05), scaling=scaling)
    assert plan.precisions == {"experts": f"fp8_{scaling}"}
    got = verify(model, batches(seed=2), loss, plan)
    assert got.passed
    assert got.error > 0.01
    wanted = torch.autograd.grad(loss(model, batches(1)[0]), model.experts.weight3)[0]
    with apply(model, plan):
        for _ in range(2):
            gradient = torch.autograd.grad(loss(model, batches(1)[0]), model.experts.weight3)[0]
    assert (gradient - wanted).norm() / wanted.norm() < 0.1  # E5M2 rounds by about 5%.


def test_the_guard_raises_the_layer_and_brings_it_back(target):
    model = Experts(fresh(target), (16, 0, 48))
    with Guard(model, plan_of({"experts": "fp8_delayed"}), patience=2) as guard:
        for step, x in enumerate(batches(10)):
            x[:16] *= 1e3 if step == 3 else 1
            (value := loss(model, x)).backward()
            guard.step(value)
        guard.load_state_dict(guard.state_dict())
    assert [change.after for change in guard.changes] == ["bf16", "fp8_delayed"]
    assert "group0_input" in guard.changes[0].cause

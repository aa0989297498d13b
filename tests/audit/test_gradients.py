"""A budget on the weight gradients."""

import pytest
import torch
from audited import Branches, batches, chain, loss, on_each_target

from te_conformance.audit import AuditError, Budget, apply, make_plan, uniform_plan, verify
from te_conformance.audit.sketch import SIZE, Sketch


def gradients(model, x):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss(model, x), model.parameters())])


def test_the_error_is_the_relative_distance_between_all_gradients():
    model, [x] = chain(), batches(1)
    plan, exact = uniform_plan(model, "current", Budget(on="gradients")), gradients(model, x)
    with apply(model, plan, target="torch"):
        wanted = (gradients(model, x) - exact).norm() / exact.norm()
    got = verify(model, [x], loss, plan, target="torch")
    assert got.error == pytest.approx(wanted.item(), rel=1e-4)
    assert all(parameter.grad is None for parameter in model.parameters())


@on_each_target
@pytest.mark.parametrize("scaling", ["current", "delayed"])
def test_the_layer_with_the_largest_gradient_leaves_fp8_first(target, scaling):
    model = Branches(count=4)
    model.gains[2] = 1.5
    budget, data = Budget(on="gradients", limit=0.03), batches(4)
    plan = make_plan(model, data[:2], loss, budget, target=target, scaling=scaling)
    assert [name for name, p in plan.precisions.items() if p == "bf16"] == ["layers.2"]
    assert verify(model, data[2:], loss, plan, target=target).passed


def test_a_frozen_model_has_no_gradients_to_budget():
    with pytest.raises(AuditError, match="needs a loss that has gradients"):
        make_plan(chain().requires_grad_(False), batches(), loss, Budget(on="gradients"))


@pytest.mark.parametrize("fill", [torch.Tensor.normal_, lambda x: x.fill_(1)])
def test_a_sketch_keeps_the_norm_of_a_long_vector(fill):
    torch.manual_seed(0)
    x, sketch = fill(torch.empty(5 * SIZE)), Sketch(5 * SIZE, torch.device("cpu"))
    for offset in (0, 5 * SIZE // 2 + 1):
        sketch.add(x[offset:][: 5 * SIZE // 2 + 1], offset)
    assert abs(sketch.sums.double().norm() / x.double().norm() - 1) < 0.005

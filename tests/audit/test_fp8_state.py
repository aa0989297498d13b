"""An audit in the middle of training leaves the delayed scales as they were."""

import pytest
import torch
from audited import WIDTH, batches, fresh, loss, module_of, needs_te, on_each_target
from torch import nn

from te_conformance import spec
from te_conformance.audit import make_plan, uniform_plan, verify

DELAYED = spec.PRECISIONS["fp8_delayed"].recipe


def planning(model, data, loss):
    make_plan(model, data, loss)


def verifying(precision, as_is=False):
    return lambda model, *rest: verify(model, *rest, uniform_plan(model, precision), as_is=as_is)


audits = pytest.mark.parametrize(
    "audit",
    [planning, verifying("fp8_current"), verifying("fp8_delayed"), verifying("fp8_delayed", True)],
    ids=["planning", "current", "delayed", "as it is"],
)


def gradients_after(audit, name, build, steps_before):
    target = fresh(name)
    torch.manual_seed(0)
    model = build(target)

    def in_fp8(model, x):
        with target.autocast(DELAYED):
            return loss(model, x)

    for step, x in enumerate(batches(steps_before + 3)):
        if step == steps_before:
            audit(model, [100 * x for x in batches(2, seed=2)], in_fp8)
        in_fp8(model, x * (1 + step)).backward()
    return [parameter.grad for parameter in model.parameters()]


def assert_no_trace(audit, *training):
    wanted = gradients_after(lambda *_: None, *training)
    torch.testing.assert_close(gradients_after(audit, *training), wanted, rtol=0, atol=0)


@on_each_target
@audits
@pytest.mark.parametrize("steps_before", [0, 2])
def test_training_goes_on_as_without_the_audit(target, audit, steps_before):
    def build(target):
        return nn.Sequential(*[module_of(target, spec.Linear(WIDTH, WIDTH)) for _ in range(2)])

    assert_no_trace(audit, target, build, steps_before)


@needs_te
@audits
def test_operations_keep_their_scales_too(audit):
    from transformer_engine.pytorch import ops

    assert_no_trace(audit, "te", lambda _: ops.Sequential(ops.Linear(WIDTH, WIDTH)), 2)

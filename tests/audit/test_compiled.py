"""A model that `torch.compile` has already compiled is audited, or the user is told why not."""

import pytest
import torch
from audited import batches, chain, loss

from te_conformance.audit import Budget, Watch, apply, make_plan, uniform_plan, verify


@pytest.fixture
def compiled():
    torch.compiler.reset()
    model = torch.compile(chain(), backend="aot_eager")
    loss(model, batches(1)[0]).backward()
    return model


def test_it_gets_the_plan_of_the_eager_model(compiled):
    budget = Budget(on="output", limit=0.045)
    plan, eager = (make_plan(model, batches(), loss, budget) for model in (compiled, chain()))
    assert list(plan.precisions.values()) == list(eager.precisions.values())
    got = verify(compiled, batches(seed=2), loss, plan)
    assert got.passed
    assert 0 < got.fp8_share < 1


def test_a_plan_reaches_the_compiled_code(compiled):
    x, eager = batches(1)[0], chain()
    with apply(eager, uniform_plan(eager, "fp8_current")):
        wanted = eager(x)
    with apply(compiled, uniform_plan(compiled, "fp8_current")):
        assert torch.equal(compiled(x), wanted)
    assert torch.equal(compiled(x), eager(x))


def test_a_watch_that_sees_nothing_says_what_helps(compiled):
    with Watch(compiled) as watch:
        loss(compiled, batches(1)[0]).backward()
        with pytest.warns(UserWarning, match="force_eager"):
            watch.step()
    with Watch(compiled, every=2) as watch:
        for x in batches(4):
            with torch.compiler.set_stance("force_eager" if watch.sampling else "default"):
                loss(compiled, x).backward()
            watch.step()
    assert [len(record.readings["gradient"]) for record in watch.layers.values()] == [2, 2, 2]

"""The example's pretrained model, cut down to its first blocks and one short batch each way."""

import audited
import pytest

from te_conformance.audit import Budget, make_plan, uniform_plan, verify


def test_the_plan_meets_a_budget_that_fp8_everywhere_misses():
    pytest.importorskip("transformers", reason="the example needs te-conformance[example]")
    try:
        whole, (known, held_out), _ = audited.example("language_model").smollm(count=2, rows=2)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    model, budget = whole.model, Budget(on="output", limit=0.04)
    model.layers = model.layers[:4]

    def loss(model, tokens):
        return model(tokens, use_cache=False).last_hidden_state.square().mean()

    plan = make_plan(model, [known], loss, budget, target="torch")
    ours, everywhere = (
        verify(model, [held_out], loss, each, target="torch")
        for each in (plan, uniform_plan(model, "fp8_current", budget))
    )
    assert ours.passed
    assert not everywhere.passed
    assert ours.fp8_share > 0.25

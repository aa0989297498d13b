"""Mixtures of experts from `transformers`, which keeps the experts in 3-D parameters."""

import pytest
import torch
from audited import example, kinds, on_each_target, plan_of
from torch.utils.flop_counter import FlopCounterMode

from te_conformance.audit import AuditError, Budget, Watch, apply, make_plan, uniform_plan, verify
from te_conformance.audit.trials import Trials

transformers = pytest.importorskip("transformers", reason="it needs te-conformance[example]")

EXPERTS = "model.layers.1.mlp.experts"
SIZES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 16, "moe_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 4},  # With biases, transposed weights and a gate of its own.
}
each_model = pytest.mark.parametrize("name", SIZES)
loss = example("language_model").next_token_loss


def mixture(name, implementation="eager"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(name, vocab_size=96, **sizes, **heads, **SIZES[name])
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation=implementation
    )
    for path, parameter in model.named_parameters():
        if path.endswith("proj_bias"):
            parameter.data.normal_(std=0.1)
    return model


def tokens(count=1, rows=2, length=24):
    return list(
        torch.randint(96, (count, rows, length), generator=torch.Generator().manual_seed(1))
    )


@each_model
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_the_layers_have_all_the_weight_flops_that_pytorch_counts(name, implementation):
    [batch], model = tokens(), mixture(name, implementation)
    with FlopCounterMode(display=False) as counter:
        loss(mixture(name), batch)
    by_operator = counter.get_flop_counts()["Global"]
    of_attention = by_operator.pop(torch.ops.aten.bmm)  # Rotary embeddings too.
    with Watch(model) as watch:
        loss(model, batch)
    assert sum(record.flops for record in watch.layers.values()) == sum(by_operator.values())
    census = Trials(model, [batch], loss, Budget()).census
    assert (census.coverage, census.activations.total(), census.uncounted) == (1, of_attention, [])


@each_model
def test_names_the_expert_with_an_outlier(name):
    model = mixture(name)
    model.get_submodule(EXPERTS).down_proj.data[2, 3, 5] = 1e5
    with Watch(model) as watch:
        loss(model, *tokens()).backward()
    in_weights = {
        (layer, *found) for layer, all_found in kinds(watch.layers).items() for found in all_found
    }
    assert {f for f in in_weights if f[2].endswith("weight")} == {
        (EXPERTS, "outliers", "down_proj.expert2_weight")
    }
    assert "gate_up_proj.expert2_gradient" in watch.layers[EXPERTS].readings


def gradients(model, batch):
    return torch.autograd.grad(loss(model, batch), list(model.get_submodule(EXPERTS).parameters()))


@each_model
@on_each_target
@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [("fp32", 0, 1e-5), ("fp8_current", 0.01, 0.15), ("block_scaling", 0.01, 0.15)],
)
def test_experts_compute_what_they_did_in_the_precision_asked(name, target, precision, least, most):
    """E5M2 rounds by up to 12.5%, and E4M3 by up to 6.25%."""
    [batch], model = tokens(), mixture(name)
    before = gradients(model, batch)
    with apply(model, plan_of({EXPERTS: precision}), target=target), Watch(model) as watch:
        after = gradients(model, batch)
    errors = [(a - b).norm() / b.norm() for a, b in zip(after, before, strict=True)]
    assert least <= max(errors) < most
    assert watch.layers[EXPERTS].ran_fp8 == (precision != "fp32")


@on_each_target
def test_a_plan_covers_the_experts_and_holds_while_most_sit_idle(target):
    model = mixture("qwen3_moe")
    plan = make_plan(model, tokens(), loss, Budget(on="output", limit=0.2), target=target)
    got = verify(model, tokens(rows=1, length=2), loss, plan, target=target)
    assert (plan.precisions[EXPERTS], plan.layers[EXPERTS].kind) == ("fp8_current", "experts")
    assert got.passed
    assert 0.9 < got.fp8_share < 1  # The routers stay as they are.


def test_experts_refuse_delayed_scaling_by_name():
    model = mixture("mixtral")
    assert uniform_plan(model, "delayed").precisions[EXPERTS] == "bf16"
    with pytest.raises(AuditError, match=f"{EXPERTS}' cannot run in fp8_delayed"):
        apply(model, plan_of({EXPERTS: "delayed"}))

"""Architectures without a reader of ours, against what torch counts in a real pass on a CPU."""

import json
from collections import Counter

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from support import run_pytest
from te_conformance.cli import main
from te_conformance.store import configs
from te_conformance.store.jobs import Job

transformers = pytest.importorskip("transformers")

TOKENS = 32
SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
SIZES |= {"num_hidden_layers": 4, "vocab_size": 256, "intermediate_size": 96, "pad_token_id": 0}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED = ROUTED | {"n_routed_experts": 8, "n_group": 1, "topk_group": 1}
SMALL = {
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 128},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_next": ROUTED
    | {"num_experts": 8, "shared_expert_intermediate_size": 32}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    | {"linear_num_key_heads": 4, "linear_num_value_heads": 8},
    "glm4_moe": SHARED,
    "nemotron_h": SHARED
    | {"moe_shared_expert_intermediate_size": 32, "mamba_num_heads": 16, "mamba_head_dim": 8}
    | {"ssm_state_size": 16, "n_groups": 2, "chunk_size": 16},
    "deepseek_v32": SHARED
    | {"q_lora_rank": 32, "kv_lora_rank": 32, "num_key_value_heads": 4, "v_head_dim": 16}
    | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "first_k_dense_replace": 1}
    | {"index_n_heads": 16, "index_head_dim": 32, "index_topk": 8},
    "gemma4_text": {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 256}
    | {"global_head_dim": 32},
}


def config_of(family):
    text = {"model_type": family, **SIZES, **SMALL[family]}
    return {"model_type": "gemma4", "text_config": text} if family == "gemma4_text" else text


def counted_flops(family):
    """Of the modules that hold a matrix themselves, with experts that run one by one."""
    config = transformers.AutoConfig.for_model(family, **SIZES | SMALL[family])
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    counts, started = Counter(), {}
    with FlopCounterMode(display=False) as counter:
        for module in model.modules():
            holds_matrix = any(p.dim() > 1 for p in module.parameters(recurse=False))
            if holds_matrix and not isinstance(module, torch.nn.Conv1d):
                total = counter.get_total_flops
                module.register_forward_pre_hook(lambda m, _, f=total: started.update({m: f()}))
                module.register_forward_hook(
                    lambda m, *_, f=total: counts.update({m: f() - started[m]})
                )
        model(torch.randint(256, (1, TOKENS)))
    return counts.total()


@pytest.mark.parametrize("family", SMALL)
def test_the_gemms_are_those_that_torch_counts(family):
    derived = configs.derive(config_of(family), Job(tokens=TOKENS, recipe=None))
    assert derived.flops / 3 == pytest.approx(counted_flops(family), rel=0.01)


def test_model_runs_on_each(tmp_path):
    for family in SMALL:
        (tmp_path / f"{family}.json").write_text(json.dumps(config_of(family)))
    models = [f"--model={tmp_path / family}.json" for family in SMALL]
    run = run_pytest(tmp_path, "--cpu", "--target=torch", "-m", "model and numerics", *models)
    assert run.status == 0, run.output
    assert all(family in run.output for family in SMALL)


def shapes(family, **job):
    layers = configs.derive(config_of(family), Job(tokens=TOKENS, **job)).layers
    return {x.name: (x.module, x.in_features, x.out_features, x.experts, x.tokens) for x in layers}


def test_it_fuses_and_splits_as_it_says():
    whole, split = shapes("glm4_moe"), shapes("glm4_moe", ep=4)
    assert whole["self_attn.q_proj+k_proj+v_proj"] == ("LayerNormLinear", 64, 128, 1, TOKENS)
    assert whole["post_attention_layernorm+norm"][0] == "RMSNorm"  # The experts read it too.
    assert split["mlp.experts.gate_up_proj"] == ("GroupedLinear", 64, 64, 2, 2 * TOKENS)
    dense = configs.derive({"model_type": "olmo", **SIZES}, Job(tp=2)).layers
    assert [(x.in_features, x.out_features) for x in dense][:2] == [(64, 64), (32, 64)]


def test_it_refuses_a_split_that_it_does_not_know(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(config_of("nemotron_h")))
    assert main(["model", str(tmp_path), "--tp=2"]) == 2
    assert "does not say how tensor parallelism splits mixer.in_proj" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["glm4_moe", "a_repositorys_own"])
def test_it_never_runs_a_repositorys_code(tmp_path, family):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    own |= {"model_type": family, "_name_or_path": str(tmp_path)}
    (tmp_path / "config.json").write_text(json.dumps(config_of("glm4_moe") | own))
    assert main(["model", str(tmp_path)]) == (0 if family == "glm4_moe" else 2)
    assert not (tmp_path / "ran").exists()


def test_without_transformers_only_other_architectures_are_refused(monkeypatch):
    monkeypatch.setattr(configs, "find_spec", lambda name: None)
    assert configs.derive({"model_type": "llama", **SIZES}, Job()).layers
    with pytest.raises(ValueError, match="pip install transformers"):
        configs.derive(config_of("gpt_oss"), Job())

"""The layers that a config gives, and what `te-conformance model` says."""

import json
from pathlib import Path

import pytest

from te_conformance.cli import main
from te_conformance.store import configs
from te_conformance.store.configs import FAMILIES
from te_conformance.store.jobs import Job

LLAMA = Path(__file__).with_name("configs") / "llama3-8b.json"


def sizes(family, width, layers, heads, vocabulary, ffn, **others):
    return others | {
        "model_type": family,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "vocab_size": vocabulary,
        "intermediate_size": ffn,
    }


GPT2 = {"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50257}
MIXTRAL = sizes("mixtral", 4096, 32, 32, 32000, 14336, num_local_experts=8)
GEMMA3 = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}
BIASED = {"attention_bias": True, "num_key_value_heads": 2}
CONFIGS = {
    "Llama 3 8B": json.loads(LLAMA.read_text()),
    "Llama with biases": sizes("llama", 64, 2, 4, 99, 96, mlp_bias=True, head_dim=24, **BIASED),
    "Mistral NeMo": sizes("mistral", 5120, 40, 32, 131072, 14336, head_dim=128),
    "Mixtral 8x7B": MIXTRAL,
    "Qwen2.5 0.5B": sizes("qwen2", 896, 24, 14, 151936, 4864, tie_word_embeddings=True, **BIASED),
    "Qwen3 32B": sizes("qwen3", 5120, 64, 64, 151936, 25600, num_key_value_heads=8),
    "Qwen2 with dense layers": sizes(
        "qwen2_moe", 64, 8, 16, 99, 96, decoder_sparse_step=2, mlp_only_layers=[3], qkv_bias=False
    ),
    "Qwen3 30B A3B": sizes("qwen3_moe", 2048, 48, 32, 151936, 6144, head_dim=128),
    "DeepSeek-V3": sizes("deepseek_v3", 7168, 61, 128, 129280, 18432, n_routed_experts=256),
    "DeepSeek without a query rank": sizes(
        "deepseek_v3", 64, 5, 4, 99, 96, q_lora_rank=None, n_shared_experts=2, attention_bias=True
    ),
    "Gemma 2B": sizes("gemma", 2048, 18, 8, 256000, 16384, num_key_value_heads=1),
    "Gemma 2 9B": sizes("gemma2", 3584, 42, 16, 256000, 14336, num_key_value_heads=8),
    "Gemma 3 4B": {"model_type": "gemma3", "text_config": GEMMA3 | {"num_hidden_layers": 34}},
    "GPT-2": GPT2,
    "GPT-2, narrower": GPT2 | {"n_inner": 1000, "n_positions": 77},
    **{f"defaults of {name}": {"text_config": {"model_type": name}} for name in FAMILIES},
}


@pytest.mark.parametrize("config", CONFIGS.values(), ids=list(CONFIGS))
def test_the_parameter_count_is_that_of_transformers(config):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    theirs = transformers.AutoConfig.for_model(**config.get("text_config", config))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(theirs)
    wanted = sum(parameter.numel() for parameter in model.parameters())
    assert configs.derive(config, Job()).parameters == wanted
    assert configs.derive(json.loads(theirs.to_json_string()), Job()).parameters == wanted


def shapes(config, **job):
    layers = configs.derive(config, Job(**job)).layers
    return {x.name: (x.in_features, x.out_features, x.experts, x.tokens, x.calls) for x in layers}


def test_a_rank_has_its_share_of_megatrons_fused_layers():
    assert shapes(CONFIGS["Llama 3 8B"], tp=4, tokens=512) == {
        "qkv": (4096, (8 + 2 + 2) * 128, 1, 512, 32),
        "proj": (1024, 4096, 1, 512, 32),
        "fc1": (4096, 2 * 3584, 1, 512, 32),
        "fc2": (3584, 4096, 1, 512, 32),
        "final_norm": (4096, 4096, 1, 512, 1),
        "output": (4096, 251 * 128, 1, 512, 1),
    }
    assert shapes(MIXTRAL, ep=4, tokens=512)["expert_fc1"] == (4096, 28672, 2, 1024, 32)


@pytest.fixture
def model(tmp_path, capsys):
    def run(config, *args):
        (tmp_path / "config.json").write_text(json.dumps(config))
        status = main(["model", str(tmp_path), *args])
        return status, " ".join("".join(capsys.readouterr()).split())

    return run


def test_it_prints_each_layers_share_and_what_it_assumed(model):
    status, text = model(CONFIGS["Llama 3 8B"], "--recipe=current")
    share = 4096 * 28672 * 32 / (8_030_261_248 - 128256 * 4096 - 65 * 4096)
    assert (status, f"4096 28672 8192 32 current {share:.1%}" in text) == (0, True), text
    assert "assumed: 8192 tokens a microbatch, the recipe current" in text
    assert "not covered: attention" in text


def test_it_names_refused_shapes_and_their_remedies(model):
    _, text = model(sizes("llama", 4096, 32, 32, 32000, 11008), "--tp=16", "--recipe=mxfp8")
    assert "refused: fc2: mxfp8 needs multiples of 32: pad in_features 688 to 704" in text
    assert "refused: qkv" not in text
    assert "No shape is refused with --tp 1 or 2 or 4 or 8." in text


@pytest.mark.parametrize(
    ("config", "args", "message"),
    [
        ({"model_type": "ours"}, [], "the architecture 'ours' is not one of llama, "),
        ({"text_config": {"model_type": "vit"}}, [], "`te-conformance capture` finds"),
        ({"model_type": "olmo", "num_hidden_layers": 10**9}, [], "the architecture 'olmo'"),
        ({"model_type": "llama", "hidden_size": 64}, [], "it lacks num_hidden_layers, "),
        ({"vocab": []}, [], "it has neither"),
        (MIXTRAL, ["--tp=16"], "--tp 16 does not divide its 8 key-value heads"),
        (MIXTRAL, ["--ep=3"], "--ep 3 does not divide its 8 experts"),
        (GPT2, ["--ep=2"], "it has no experts"),
        (MIXTRAL | {"hidden_size": 10**30}, [], "hidden_size: Input should be less than"),
        (MIXTRAL | {"num_hidden_layers": 10**12}, [], "num_hidden_layers: Input should be less"),
        (MIXTRAL | {"num_local_experts": 10**9}, [], "num_experts: Input should be less"),
        (MIXTRAL | {"hidden_size": True}, [], "hidden_size: Value error, it should be a number"),
        (MIXTRAL | {"hidden_size": -1}, [], "hidden_size: Input should be greater"),
        (MIXTRAL | {"num_experts_per_tok": 9}, [], "more than its 8 experts"),
    ],
)
def test_it_refuses_by_name(model, config, args, message):
    status, text = model(config, *args)
    assert (status, message in text) == (2, True), text


def test_it_replaces_only_a_model_file(model, tmp_path):
    out = tmp_path / "ours.json"
    assert model(GPT2, f"--out={out}")[0] == model(MIXTRAL, "--tp=2", f"--out={out}")[0] == 0
    assert configs.load(out) == configs.derive(MIXTRAL, Job(tp=2))
    assert model(GPT2, f"--out={tmp_path / 'config.json'}")[0] == 2
    assert json.loads((tmp_path / "config.json").read_text()) == GPT2

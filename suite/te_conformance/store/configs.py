"""Hugging Face configs: the layers that one rank runs when Megatron trains such a model."""

import math
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import Field

from te_conformance.store import files
from te_conformance.store.fields import Count
from te_conformance.store.files import BadFile
from te_conformance.store.jobs import AS_MEGATRON, VOCABULARY_MULTIPLE, Job
from te_conformance.store.layers import MOST_EXPERTS, ModelLayer, Width, merged
from te_conformance.store.models import FORMAT, Model
from te_conformance.store.traced_layers import TracedRank

_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_SPELLINGS = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_experts",
}


def _family(*sizes: int | None, **others: object) -> dict[str, Any]:
    names = (*_SIZES, "intermediate_size", "num_key_value_heads", "head_dim")
    return dict(zip(names, sizes, strict=True)) | {"tie_word_embeddings": False} | others


_BIAS: dict[str, Any] = {"attention_bias": False}
_GEMMA = _BIAS | {"tie_word_embeddings": True}
_SPARSE: dict[str, Any] = {"decoder_sparse_step": 1, "mlp_only_layers": None}

# The keys that `transformers` reads for each `model_type`, and its defaults for them.
FAMILIES = {
    "llama": _family(4096, 32, 32, 32000, 11008, None, None, mlp_bias=False, **_BIAS),
    "mistral": _family(4096, 32, 32, 32000, 14336, 8, None),
    "mixtral": _family(4096, 32, 32, 32000, 14336, 8, None, num_experts=8, num_experts_per_tok=2),
    "qwen2": _family(4096, 32, 32, 151936, 22016, 32, None),
    "qwen3": _family(4096, 32, 32, 151936, 22016, 32, 128, **_BIAS),
    "qwen2_moe": _family(2048, 24, 16, 151936, 5632, 16, None, qkv_bias=True, **_SPARSE)
    | {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
    | {"shared_expert_intermediate_size": 5632},
    "qwen3_moe": _family(2048, 24, 32, 151936, 6144, 4, None, **_BIAS, **_SPARSE)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "deepseek_v3": _family(7168, 61, 128, 129280, 18432, None, None, **_BIAS)
    | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
    | {"n_shared_experts": 1, "first_k_dense_replace": 3, "q_lora_rank": 1536}
    | {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    "gemma": _family(3072, 28, 16, 256000, 24576, 16, 256, **_GEMMA),
    "gemma2": _family(2304, 26, 8, 256000, 9216, 4, 256, **_GEMMA),
    "gemma3_text": _family(2304, 26, 8, 262208, 9216, 4, 256, **_GEMMA),
    "gpt2": _family(768, 12, 12, 50257, None, None, None, tie_word_embeddings=True)
    | {"n_positions": 1024, "add_cross_attention": False},
}

_Few = Annotated[Count, Field(le=MOST_EXPERTS)]
_Any = Annotated[int, Field(ge=0, le=2**22)]


class Config(pydantic.BaseModel):
    """A Hugging Face config. Keys that the model's family lacks have neutral defaults."""

    model_type: str
    hidden_size: Width
    num_hidden_layers: _Few
    num_attention_heads: _Few
    vocab_size: Width
    intermediate_size: Width | None
    num_key_value_heads: _Few | None
    head_dim: Width | None
    tie_word_embeddings: bool
    attention_bias: bool = False
    qkv_bias: bool = False
    mlp_bias: bool = False
    n_positions: _Any = 0
    add_cross_attention: bool = False
    num_experts: Annotated[int, Field(ge=0, le=MOST_EXPERTS)] = 0
    num_experts_per_tok: _Few = 1
    moe_intermediate_size: Width | None = None
    shared_expert_intermediate_size: _Any = 0
    n_shared_experts: _Any | None = None
    decoder_sparse_step: Count = 1
    mlp_only_layers: set[int] | None = None
    first_k_dense_replace: _Any = 0
    q_lora_rank: Width | None = None
    kv_lora_rank: _Any = 0
    qk_nope_head_dim: _Any = 0
    qk_rope_head_dim: _Any = 0
    v_head_dim: _Any = 0

    model_config = pydantic.ConfigDict(protected_namespaces=())

    @property
    def sparse_layers(self) -> int:
        after_dense = range(self.first_k_dense_replace, self.num_hidden_layers)
        sparse = {i for i in after_dense if (i + 1) % self.decoder_sparse_step == 0}
        return len(sparse - (self.mlp_only_layers or set())) if self.num_experts else 0


def load(path: Path, job: Job | None = None) -> Model:
    """A model file, a config, or the folder of a checkpoint. `job` is only for a config."""
    path = path / "config.json" if path.is_dir() else path

    def parse(content: bytes) -> object:
        data = files.parse_json(content)
        if not isinstance(data, dict) or not data.keys() & {"format", "model_type", "text_config"}:
            raise BadFile(
                path, "it has neither a model file's `format` nor a config's `model_type`"
            )
        if "model_type" not in data and "format" in data:
            if job:
                raise BadFile(
                    path, "only a config takes sizes and a recipe; edit this file instead"
                )
            return data
        try:
            return derive(data, job or Job())
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise BadFile(path, f"{first['loc'][0]}: {first['msg']}") from error
        except ValueError as error:
            raise BadFile(path, error) from error

    return files.read(path, Model, parse)


def derive(data: dict[str, Any], job: Job) -> Model:
    nested = isinstance(data.get("text_config"), dict)
    text = data["text_config"] if nested else data
    family = str(text.get("model_type", data.get("model_type")))[:100]
    if family in FAMILIES:
        config, defaults = _read(family, text, nested)
        rank, has_experts = _Rank(config, job), bool(config.sparse_layers)
        layers, parameters = [*rank.layers(), rank.output()], _parameters(config)
        own = [f"transformers' defaults for {', '.join(defaults)}"] * bool(defaults)
    else:
        traced = _traced(family, data if "model_type" in data else text, job)
        layers, parameters = list(traced.layers()), traced.trace.parameters
        own, has_experts = list(traced.assumed), traced.has_experts
    parallel = f"tensor parallel size {job.tp}"
    parallel += f", expert parallel size {job.ep}" * has_experts
    precision = f"the recipe {job.recipe} on BF16" if job.recipe else "BF16"
    assumed = {
        f"{job.tokens} tokens a microbatch, {precision}, {parallel}": True,
        "Megatron's fused layers, cached weights and fused weight gradients": True,
        "the output layer stays in BF16, with Megatron's padding of the vocabulary": True,
        "every expert gets the same number of tokens": has_experts,
    } | dict.fromkeys(own, True)
    not_covered = {
        "attention, activations, embeddings and communication": True,
        "convolutions and state-space scans, if it has any": family not in FAMILIES,
        "the router": has_experts and family in FAMILIES,
        "multi-token prediction": data.get("num_nextn_predict_layers"),
        "all but the language model": nested,
    }
    return Model(
        format=FORMAT,
        version=2,
        name=family,
        layers=merged(layers),
        parameters=parameters,
        assumed=[text for text, applies in assumed.items() if applies],
        not_covered=[text for text, applies in not_covered.items() if applies],
    )


def _traced(family: str, data: dict[str, Any], job: Job) -> TracedRank:
    try:
        if not find_spec("transformers"):
            raise ValueError("`pip install transformers` lets it be taken from its own model")
        from te_conformance.store import tracing

        return TracedRank(tracing.trace(data), job)
    except ValueError as error:
        raise ValueError(
            f"the architecture {family!r} is not one of {', '.join(FAMILIES)}, and {error}; "
            "`te-conformance capture` finds the layers of any running job"
        ) from error


def _read(family: str, text: dict[str, Any], nested: bool) -> tuple[Config, list[str]]:
    """The config, and the sizes for which it relies on defaults."""
    defaults = FAMILIES[family]
    given = {_SPELLINGS.get(key, key): value for key, value in text.items()}
    given = {key: value for key, value in given.items() if key in defaults}
    absent = [k for k, value in defaults.items() if k not in given and type(value) is int]
    # Only a nested config is saved without the values that equal their defaults.
    if not nested and (missing := [k for k in absent if k in (*_SIZES, "intermediate_size")]):
        raise ValueError(f"it lacks {', '.join(missing)}")
    config = Config(model_type=family, **defaults | given)
    if config.add_cross_attention:
        raise ValueError("cross-attention is not derived; `te-conformance capture` finds it")
    if config.intermediate_size is None and family != "gpt2":
        raise ValueError("intermediate_size is null")
    if 0 < config.num_experts < config.num_experts_per_tok:
        raise ValueError(f"num_experts_per_tok is more than its {config.num_experts} experts")
    return config, absent


def _parameters(config: Config) -> int:
    layers = _Rank(config, Job(tokens=1, recipe=None)).layers()
    in_layers = sum(
        int(layer.calls) * sum(map(math.prod, layer.sized().spec.parameters().values()))
        for layer in layers
    )
    embeddings = config.vocab_size * (2 - config.tie_word_embeddings) + config.n_positions
    gates = config.sparse_layers * (config.num_experts + (config.model_type == "qwen2_moe"))
    return in_layers + config.hidden_size * (embeddings + gates)


class _Rank:
    def __init__(self, config: Config, job: Job) -> None:
        self.config, self.job, self.width = config, job, config.hidden_size
        self.gpt2, self.gemma = config.model_type == "gpt2", config.model_type.startswith("gemma")
        self.centred = {"zero_centered_gamma": True} if self.gemma else {}
        self.depth = config.num_hidden_layers

    def layers(self) -> Iterator[ModelLayer]:
        config = self.config
        yield from self.latent_attention() if config.kv_lora_rank else self.attention()
        if dense := self.depth - config.sparse_layers:
            hidden = config.intermediate_size or 4 * self.width
            yield from self.mlp("", "LayerNormLinear", hidden, dense)
        if config.sparse_layers:
            yield from self.experts(config.sparse_layers)
        elif self.job.ep > 1:
            raise ValueError("it has no experts, so --ep must be 1")
        if config.model_type in ("gemma2", "gemma3_text"):
            yield self.norm("post_norm", self.width, 2 * self.depth)
        yield self.norm("final_norm", self.width, 1)

    def attention(self) -> Iterator[ModelLayer]:
        config, all_heads = self.config, self.config.num_attention_heads
        channels = config.head_dim or self.width // all_heads
        heads = self.job.share(all_heads, "attention heads")
        groups = self.job.share(config.num_key_value_heads or all_heads, "key-value heads")
        bias = self.gpt2 or config.attention_bias
        qkv_bias = bias or config.qkv_bias or config.model_type == "qwen2"
        out = (heads + 2 * groups) * channels
        yield self.gemm("qkv", "LayerNormLinear", self.width, out, self.depth, qkv_bias)
        if config.model_type.startswith(("qwen3", "gemma3")):
            yield self.norm("q_norm", channels, self.depth, heads)
            yield self.norm("k_norm", channels, self.depth, groups)
        yield self.gemm("proj", "Linear", heads * channels, self.width, self.depth, bias)

    def latent_attention(self) -> Iterator[ModelLayer]:
        config, depth, bias = self.config, self.depth, self.config.attention_bias
        heads = self.job.share(config.num_attention_heads, "attention heads")
        queries = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
        yield self.norm("input_norm", self.width, depth)
        if rank := config.q_lora_rank:
            yield self.gemm("q_down", "Linear", self.width, rank, depth, bias)
            yield self.gemm("q_up", "LayerNormLinear", rank, queries, depth)
        else:
            yield self.gemm("q", "Linear", self.width, queries, depth)
        rank, up = config.kv_lora_rank, heads * (config.qk_nope_head_dim + config.v_head_dim)
        down = rank + config.qk_rope_head_dim
        yield self.gemm("kv_down", "Linear", self.width, down, depth, bias)
        yield self.gemm("kv_up", "LayerNormLinear", rank, up, depth)
        yield self.gemm("proj", "Linear", heads * config.v_head_dim, self.width, depth, bias)

    def experts(self, calls: int) -> Iterator[ModelLayer]:
        config = self.config
        hidden = config.moe_intermediate_size or config.intermediate_size or 0
        experts = self.job.share(config.num_experts, "experts", "ep")
        routed = {"experts": experts, "tokens": self.job.tokens * config.num_experts_per_tok}
        yield self.norm("mlp_norm", self.width, calls)
        yield from self.mlp("expert_", "GroupedLinear", hidden, calls, **routed)
        shared = config.shared_expert_intermediate_size or hidden * (config.n_shared_experts or 0)
        if shared:
            yield from self.mlp("shared_", "Linear", shared, calls)

    def mlp(
        self, name: str, first: str, hidden: int, calls: int, **rest: int
    ) -> Iterator[ModelLayer]:
        hidden, bias = self.job.share(hidden, "MLP channels"), self.gpt2 or self.config.mlp_bias
        gated = hidden * (1 if self.gpt2 else 2)
        yield self.gemm(f"{name}fc1", first, self.width, gated, calls, bias, **rest)
        second = first.removeprefix("LayerNorm")
        yield self.gemm(f"{name}fc2", second, hidden, self.width, calls, bias, **rest)

    def output(self) -> ModelLayer:
        tiles = math.ceil(self.config.vocab_size / (VOCABULARY_MULTIPLE * self.job.tp))
        out = tiles * VOCABULARY_MULTIPLE
        return self.layer("output", "Linear", self.width, out, 1, options={"bias": False})

    def gemm(
        self, name: str, module: str, k: int, n: int, calls: int, bias: bool = False, **rest: int
    ) -> ModelLayer:
        options: dict[str, object] = {} if bias else {"bias": False}
        if module == "LayerNormLinear" and not self.gpt2:
            options |= {"normalization": "RMSNorm", **self.centred}
        options |= AS_MEGATRON
        return self.layer(
            name, module, k, n, calls, recipe=self.job.recipe, options=options, **rest
        )

    def norm(self, name: str, width: int, calls: int, heads: int = 1) -> ModelLayer:
        module, tokens = "LayerNorm" if self.gpt2 else "RMSNorm", self.job.tokens * heads
        return self.layer(name, module, width, width, calls, tokens=tokens, options=self.centred)

    def layer(
        self, name: str, module: str, k: int, n: int, calls: int, **rest: object
    ) -> ModelLayer:
        given = {"name": name, "module": module, "in_features": k, "out_features": n}
        return ModelLayer.model_validate(
            given | {"calls": calls, "tokens": self.job.tokens, "recipe": None} | rest
        )

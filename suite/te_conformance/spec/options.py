"""The grid's table: every option and use, where it applies, and what it may change.

Arguments are spelled as in `MultiheadAttention` where modules differ. Names are part of stored
check ids, so they never change.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from te_conformance.spec.recipes import RECIPES

Changes = Literal["nothing", "sums", "result"]
"""What an option may change, and so how it is judged.

nothing: the run equals the plain run, which lacks the option, bit for bit.
sums: the same, but parameter gradients may be added up in another order or dtype.
result: the plain run has the option too, and the float64 reference judges it.
"""

LINEARS = ("Linear", "LayerNormLinear")
FUSED = ("LayerNormLinear", "LayerNormMLP")
GEMMS = (*LINEARS, "LayerNormMLP", "GroupedLinear")
NORMS = ("LayerNorm", "RMSNorm")
ATTENDING = ("MultiheadAttention", "TransformerLayer")
OPS = ("ops.Linear", "ops.Sequential", "ops.GroupedLinear")
GROUPED = ("GroupedLinear", "ops.GroupedLinear")
MODULES = (*GEMMS, *NORMS, *ATTENDING, *OPS)

_CLASSIC = (*GEMMS, *ATTENDING)
_WEIGHTED = (*_CLASSIC, *OPS)
_BIASED = (*_CLASSIC, "ops.Linear", "ops.Sequential")
_NORMED = (*FUSED, *ATTENDING, "ops.Sequential")
_MLPS = ("LayerNormMLP", "TransformerLayer")
_ATTENTION, _LAYER = ("MultiheadAttention",), ("TransformerLayer",)
_GROUPED, _CHAINS, _SEQUENTIAL = GROUPED[:1], OPS[:2], ("ops.Sequential",)

_ANY = ("bf16", *RECIPES)
_DELAYED, _PER_TENSOR = ("delayed",), ("delayed", "current")
_STATELESS = tuple(name for name in RECIPES if name != "delayed")
_NOT_FP4 = tuple(name for name in _ANY if name != "nvfp4")  # Its Hadamard transform needs BF16.

# Fused attention may add in any order, and its choice of kernel depends on the call. The Python
# scale update keeps another history, so only the rows that ask for it get it.
REPEATABLE = {
    "NVTE_FLASH_ATTN": "0",
    "NVTE_FUSED_ATTN": "0",
    "NVTE_UNFUSED_ATTN": "1",
    "NVTE_UNFUSED_FP8_UPDATE": "0",
}

MADE = "made at run time"
"""Stands for a tensor or a function."""


@dataclass(frozen=True)
class Option:
    name: str
    changes: Changes
    modules: tuple[str, ...] = MODULES
    recipes: tuple[str, ...] = _ANY
    init: Mapping[str, Any] = field(default_factory=dict)
    call: Mapping[str, Any] = field(default_factory=dict)
    switches: Mapping[str, str] = field(default_factory=dict)
    recipe: Mapping[str, Any] = field(default_factory=dict)
    implies: tuple[str, ...] = ()
    """Options that come with it, unless the row has another value of their factor."""
    moves_scales: bool = False
    """Whether it changes the result under delayed scaling, and only there."""
    omits: tuple[str, ...] = ()
    """Patterns of the delayed-scaling state that it rightly leaves different."""


def _arg(
    name: str, value: object, changes: Changes, modules: tuple[str, ...], **rest: Any
) -> Option:
    """An argument of the constructor, named after itself and its value."""
    init = {name: value, **rest.pop("init", {})}
    label = name if value in (True, MADE) or isinstance(value, tuple | dict) else f"{name}:{value}"
    return Option(label, changes, modules, init=init, **rest)


def _switch(name: str, value: str, modules: tuple[str, ...], **rest: Any) -> Option:
    return Option(f"{name}:{value}", "result", modules, switches={name: value}, **rest)


def _tuning(name: str, recipes: tuple[str, ...], **fields: object) -> Option:
    return Option(name, "result", _WEIGHTED, recipes, recipe=fields)


def _attending(name: str, init: Mapping[str, object], **call: object) -> Option:
    return Option(name, "result", ATTENDING, init=init, call=call)


def _fp8_parameters(name: str, recipes: tuple[str, ...] = RECIPES, *implies: str) -> Option:
    # TE cannot split an FP8 weight, and records its amax when it is written, not when it is used.
    implies += ("fuse_qkv_params",)
    return Option(name, "nothing", _WEIGHTED, recipes, implies=implies, omits=("*weight *",))


_WITH_NORM = ("input_layernorm",)
_SM_MARGINS = {f"NVTE_{phase}_LAYERNORM_SM_MARGIN": "16" for phase in ("FWD", "BWD", "INF")}
_SEQUENCE_PARALLEL = {"sequence_parallel": True}
_PADDED = {"attn_mask_type": "padding_causal"}
_LENGTHS = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_kv", "max_seqlen_q", "max_seqlen_kv"], MADE)
_CLAMP = {"activation_params": {"limit": 1.5, "alpha": 1.2}}
_GATES = ((1.0, 0.0), (0.25, 0.75), (0.0, 0.0), (0.5, 0.0), (0.0, 1.5), (0.75, 0.0), (1.25, 0.5))
_HALVES = ("query", "key")
_LOSS = {"labels": (3, 200, 0, 77, 255), "label_smoothing": 0.1}

# A row has at most one option of each factor.
FACTORS: dict[str, list[Option]] = {
    "recipe": [
        _tuning("fp8_format:E4M3", _PER_TENSOR, format="E4M3"),
        _tuning("fp8_format:HYBRID", ("block_scaling", "mxfp8"), format="HYBRID"),
        _tuning("amax_history_len:1", _DELAYED, history=1, amax_algo="most_recent"),
        _tuning("margin:2", _DELAYED, margin=2),
        _tuning("use_power_2_scales", ("current",), power_2_scales=True),
        _tuning("backward_override:high_precision", _STATELESS, backward="high_precision"),
        _tuning("backward_override:dequantized", _STATELESS, backward="dequantized"),
    ],
    "dtype": [
        Option("params_dtype:float16", "result", recipes=_NOT_FP4),
        Option("params_dtype:float32", "result", recipes=_NOT_FP4),
        Option("torch.autocast", "result"),
    ],
    "bias": [_arg("bias", False, "result", _BIASED)],
    "returned bias": [_arg("return_bias", True, "result", (*GEMMS, *_ATTENTION))],
    "norm": [_arg("normalization", "RMSNorm", "result", _NORMED, implies=_WITH_NORM)],
    "gamma": [
        _arg("zero_centered_gamma", True, "result", _NORMED + NORMS, implies=_WITH_NORM),
        _arg("eps", 0.25, "result", _NORMED + NORMS, implies=_WITH_NORM),
    ],
    "outputs": [
        _arg("return_layernorm_output", True, "result", FUSED + _ATTENTION, implies=_WITH_NORM),
        _arg(
            "return_layernorm_output_gathered",
            True,
            "result",
            FUSED,
            init={"return_layernorm_output": True},
        ),
        # Only under delayed scaling can every GPU's GEMM write FP8.
        Option("fp8_output", "result", LINEARS, _DELAYED, call={"fp8_output": True}),
        Option("fp8_grad", "result", ("Linear",), _DELAYED, call={"fp8_grad": True}),
        Option("out", "nothing", _GROUPED, call={"out": MADE, "dgrad_out": MADE}),
        _arg("MakeExtraOutput", True, "result", _CHAINS),
    ],
    "activation": [
        _arg("activation", "swiglu", "result", _MLPS + _SEQUENTIAL),
        _arg("activation", "geglu", "result", ("LayerNormMLP", *_SEQUENTIAL)),
        _arg("activation", "srelu", "result", ("LayerNormMLP", *_SEQUENTIAL)),
        _arg("activation", "silu", "result", ("LayerNormMLP", *_SEQUENTIAL)),
        _arg("activation", "clamped_swiglu", "result", _MLPS + _SEQUENTIAL, init=_CLAMP),
    ],
    "weight layout": [
        _arg("parameters_split", {"query": 192, "key": 64}, "nothing", LINEARS),
        _arg("fuse_qkv_params", True, "nothing", ATTENDING, init={"qkv_weight_interleaved": False}),
        _arg("qkv_weight_interleaved", True, "result", ATTENDING, init={"fuse_qkv_params": True}),
        _arg("BasicLinear", True, "nothing", _CHAINS),
    ],
    "saved activations": [
        _arg("cache_quantized_input", True, "result", _SEQUENTIAL, recipes=_PER_TENSOR),
        _arg("save_original_input", True, "nothing", ("Linear", "GroupedLinear")),
        Option("LayerNormMLP.checkpoint", "nothing", ("LayerNormMLP",), init={"checkpoint": True}),
        Option(
            "checkpoint_core_attention",
            "nothing",
            ATTENDING,
            call={"checkpoint_core_attention": True},
        ),
    ],
    "bookkeeping": [
        _arg("name", "block", "nothing", _CLASSIC),
        _arg("init_method", MADE, "nothing", _CLASSIC),
        _arg("get_rng_state_tracker", MADE, "nothing", _WEIGHTED),
        _arg("seq_length", 32, "nothing", (*_MLPS, *_ATTENTION), init={"micro_batch_size": 2}),
        _arg("layer_number", 3, "nothing", ATTENDING, call={"fast_zero_fill": False}),
        # On one rank. A row-parallel layer adds its bias after the GEMM has rounded.
        _arg(
            "parallel_mode",
            "column",
            "nothing",
            (*LINEARS, *_GROUPED, *_CHAINS),
            implies=("tp_group",),
        ),
        _arg("parallel_mode", "row", "result", ("Linear", *_GROUPED)),
        _arg("set_parallel_mode", True, "result", (*_MLPS, *_ATTENTION), init=_SEQUENCE_PARALLEL),
    ],
    "process group": [_arg("tp_group", MADE, "nothing", _CLASSIC + _CHAINS)],
    "sequence parallel": [_arg("sequence_parallel", True, "nothing", (*GEMMS, *NORMS, *_CHAINS))],
    "structure": [
        _arg("input_layernorm", True, "result", _ATTENTION),
        _arg("apply_residual_connection_post_layernorm", True, "result", _LAYER),
        _arg("output_layernorm", True, "result", _LAYER),
        _arg("parallel_attention_mlp", True, "result", _LAYER),
        _arg("AddExtraInput", True, "result", _CHAINS),
        Option("idle_expert", "result", GROUPED),
    ],
    "source": [
        _arg("attention_type", "cross", "result", _ATTENTION, call={"encoder_output": MADE}),
        _arg("layer_type", "decoder", "result", _LAYER, call={"encoder_output": MADE}),
        Option(
            "enc_dec_attn_mask_type:causal",
            "result",
            _LAYER,
            init={
                "layer_type": "decoder",
                "enc_dec_attn_mask_type": "causal",
                "enc_dec_window_size": (9, 0),
            },
            call={"encoder_output": MADE},
        ),
        _arg("ConstantScale", 0.7, "result", _CHAINS),
        _arg("Quantize", True, "result", _CHAINS),
    ],
    "heads": [
        _arg("num_gqa_groups", 2, "result", ATTENDING),
        _arg("kv_channels", 64, "result", ATTENDING),
        _arg("qkv_format", "bshd", "result", ATTENDING),
    ],
    "mask": [
        _arg("attn_mask_type", "no_mask", "result", ATTENDING),
        _arg("attn_mask_type", "arbitrary", "result", ATTENDING, call={"attention_mask": MADE}),
        _attending("attn_mask_type:padding_causal", _PADDED, attention_mask=MADE),
        _attending("cu_seqlens", _PADDED, pad_between_seqs=False, **_LENGTHS),
        _arg("window_size", (7, 0), "result", ATTENDING),
        _attending(
            "bottom_right_diagonal",
            {"attn_mask_type": "no_mask", "window_size": (5, 3), "bottom_right_diagonal": True},
        ),
    ],
    "mask given to": [Option("mask_in_forward", "nothing", ATTENDING)],
    "scores": [
        _arg("softcap", 1.5, "result", ATTENDING),
        _arg("softmax_type", "learnable", "result", ATTENDING),
        *(
            _attending(kind, {}, core_attention_bias_type=kind, core_attention_bias=MADE)
            for kind in ("pre_scale_bias", "post_scale_bias")
        ),
        _attending("alibi_slopes", {}, core_attention_bias_type="alibi", alibi_slopes=MADE),
    ],
    "positions": [
        _attending("rotary_pos_emb", {}, rotary_pos_emb=MADE),
        _attending("rotary_pos_interleaved", {"rotary_pos_interleaved": True}, rotary_pos_emb=MADE),
    ],
    "query and key norm": [
        _arg("qk_norm_type", "RMSNorm", "result", ATTENDING),
        _arg("qk_norm_type", "L2Normalization", "result", ATTENDING),
        _attending(
            "qk_norm_before_rope",
            {"qk_norm_type": "LayerNorm", "qk_norm_before_rope": True, "qk_norm_eps": 0.25},
        ),
    ],
    "dropout": [
        _arg("attention_dropout", 0.2, "result", ATTENDING),
        _arg("hidden_dropout", 0.2, "result", _LAYER),
        _arg("drop_path_rate", 0.2, "result", _LAYER),
    ],
    "switch": [
        _switch("NVTE_BIAS_DROPOUT_FUSION", "0", _LAYER),
        _switch("NVTE_MASKED_SOFTMAX_FUSION", "0", ATTENDING),
        _switch("NVTE_UNFUSED_FP8_UPDATE", "1", _WEIGHTED, recipes=_DELAYED),
        Option("NVTE_LAYERNORM_SM_MARGIN", "result", FUSED + ATTENDING, switches=_SM_MARGINS),
        _arg("sm_margin", 16, "result", NORMS + _SEQUENTIAL),
    ],
    "GELU fusion": [_switch("NVTE_BIAS_GELU_NVFUSION", "0", _MLPS, recipes=("bf16",))],
    # Uses: how the module is called and trained.
    "microbatches": [Option("microbatches", "result")],
    "weight cache": [
        Option(
            "is_first_microbatch",
            "nothing",
            _CLASSIC,
            implies=("microbatches",),
            omits=("*weight history",),
        )
    ],
    "schedule": [
        Option("forwards_first", "nothing", implies=("microbatches",)),
        Option("autocast:per_block", "nothing", _WEIGHTED, _STATELESS),
    ],
    "between steps": [
        Option("no_grad", "nothing"),
        Option("no_grad:after_training", "nothing"),
        Option("no_grad:unquantized", "nothing", _WEIGHTED, RECIPES),
        Option("inference_mode", "nothing"),
        Option("another_recipe", "nothing", _WEIGHTED, RECIPES),
        # TE's own tests promise zero tokens for these two.
        Option("empty_input", "sums", ("Linear", *GROUPED), moves_scales=True),
    ],
    "wrapper": [
        Option("checkpoint", "nothing"),
        Option("checkpoint:around_autocast", "nothing"),
        Option("checkpoint:keywords", "nothing"),
        Option("checkpoint:nested", "nothing"),
        Option("make_graphed_callables", "nothing"),
        Option("get_cpu_offload_context", "nothing"),
    ],
    "reentrant": [
        # LayerNormMLP gives up its fused bias and GELU then, which moves a rounding.
        Option(
            "use_reentrant:False", "nothing", implies=("checkpoint", "NVTE_BIAS_GELU_NVFUSION:0")
        )
    ],
    "lifecycle": [
        Option("resume", "nothing"),
        Option("resume:into_a_used_model", "nothing"),
        Option("deepcopy", "nothing"),
        Option("deepcopy:after_training", "nothing"),
        Option("device:meta", "nothing", implies=("fuse_qkv_params",)),
        Option("Module.to", "nothing"),
    ],
    "FP8 parameters": [
        _fp8_parameters("quantized_model_init"),
        _fp8_parameters("quantized_model_init:raw_update", _PER_TENSOR),
        _fp8_parameters("quantized_model_init:on_resume", RECIPES, "resume"),
    ],
    "main_grad": [
        Option(
            name,
            "sums",
            _WEIGHTED,
            init={"fuse_wgrad_accumulation": True},
            implies=("fuse_qkv_params",),
        )
        for name in ("fuse_wgrad_accumulation", "fuse_wgrad_accumulation:as_megatron")
    ],
    "delayed weight gradient": [
        _arg("delay_wgrad_compute", True, "sums", (*GEMMS, "ops.GroupedLinear"))
    ],
    # Without a weight gradient's GEMM, another kernel sums the bias gradient.
    "frozen": [
        Option("frozen:matrices", "sums", _BIASED, omits=("*gradient *",)),
        Option("frozen:vectors", "sums", _BIASED),
        Option("frozen:first_block", "sums", omits=("0.*gradient *",)),
    ],
    "input gradient": [Option("input_without_grad", "nothing")],
    "sharing": [
        Option("called_twice", "sums", implies=("equal_weights",), moves_scales=True),
        Option("tied_weights", "sums", implies=("equal_weights",)),
    ],
    # torch sums the gradient of a bias that it adds in an order that follows the layout.
    "input": [
        Option("input:2d", "sums", (*GEMMS, *NORMS, *OPS)),
        Option("input:strided", "sums"),
        Option("batch_size_changes", "result"),
    ],
}

# Not crossed with the others.
EXTRAS = [
    Option("equal_weights", "result"),
    *(
        _arg("activation", name, "result", ("LayerNormMLP", *_SEQUENTIAL))
        for name in ("glu", "qgelu", "qgeglu", "relu", "reglu", "sreglu")
    ),
    _arg("glu_interleave_size", 32, "result", _SEQUENTIAL),
    Option(
        "glu_linear_offset",
        "result",
        _SEQUENTIAL,
        init={"activation": "clamped_swiglu"}
        | {"activation_params": _CLAMP["activation_params"] | {"glu_linear_offset": 0.25}},
    ),
    # It makes the cast that the GEMM before it would. A bias would sum the cast gradient.
    Option("Quantize:backward", "result", OPS[:1], init={"Quantize:backward": True, "bias": False}),
    Option("tokens:2048", "result"),  # TE offloads only tensors of 256K elements or more.
    # The rest of a training step. `gates` and `labels` repeat over the tokens.
    _arg("qkv_format", "thd", "result", _ATTENTION),
    Option("moe_permute", "result", _GROUPED, call={"gates": _GATES}),
    Option("parallel_cross_entropy", "result", LINEARS, call=_LOSS),
    Option("FusedAdam", "nothing", GEMMS),
    Option(
        "cast_master_weights_to_fp8",
        "nothing",
        GEMMS,
        (*_PER_TENSOR, "block_scaling"),
        implies=("quantized_model_init",),
    ),
    Option(
        "_order", "nothing", implies=("make_graphed_callables", "forwards_first", "microbatches")
    ),
    Option(
        "enc_dec_attn_mask",
        "result",
        _LAYER,
        init={"layer_type": "decoder", "enc_dec_attn_mask_type": "arbitrary"},
        call={"encoder_output": MADE, "enc_dec_attn_mask": MADE},
    ),
    Option(
        "enc_dec_bottom_right_diagonal",
        "result",
        _LAYER,
        init={"layer_type": "decoder", "enc_dec_window_size": (5, 3)}
        | {"enc_dec_bottom_right_diagonal": True},
        call={"encoder_output": MADE},
    ),
    # These add in any order, so only the reference judges them.
    *(Option(f"backend:{name}", "result", ATTENDING) for name in ("fused", "flash")),
]

# The life of a module. Not crossed with the others either.
LIFE = [
    # Other routes to initial values.
    Option("reset_parameters", "nothing", implies=("fuse_qkv_params",)),
    Option("Module.to_empty", "nothing", implies=("fuse_qkv_params",)),
    Option("built_in_autocast", "nothing", recipes=RECIPES),
    Option("load_state_dict:assign", "nothing"),
    # Other forms of an argument.
    Option("device:str", "nothing"),
    Option("device:meta_object", "nothing", implies=("device:meta", "fuse_qkv_params")),
    Option("params_dtype:default", "nothing"),
    Option("parameters_split:names", "nothing", LINEARS, init={"parameters_split": _HALVES}),
    Option("normalized_shape:tuple", "nothing", NORMS),
    Option("hidden_size", "nothing", NORMS),  # Megatron's spelling of normalized_shape.
    Option("m_splits:tensor", "nothing", _GROUPED),
    # The modes of an nn.Module.
    Option("Module.eval", "nothing"),
    Option("Module.requires_grad_", "nothing", recipes=("bf16", *_STATELESS)),
    Option("Module.bfloat16", "nothing"),
    Option("Module.cpu", "nothing"),
    Option("Module.hooks", "nothing"),
]

OPTIONS = {o.name: o for options in (*FACTORS.values(), EXTRAS, LIFE) for o in options}

_GRAPHS, _OFFLOAD = "make_graphed_callables", "get_cpu_offload_context"
_FP8_PARAMETERS, DROPOUT = "quantized_model_init*", "*_dropout:*|drop_path_rate:*"
_CROSS = "attention_type:cross|layer_type:decoder|enc_dec_*"

# Combinations that have no meaning, or no run that they must equal. The patterns are those of
# known issues, and also match the row's module and recipe.
NEVER_TOGETHER: dict[str, list[tuple[str, ...]]] = {
    "a graph has fixed shapes, buffers, kernels and random numbers": [
        (_GRAPHS, "batch_size_changes|empty_input|idle_expert|another_recipe"),
        (_GRAPHS, "forwards_first", "!_order"),
        (_GRAPHS, f"deepcopy:after_training|called_twice|nvfp4|get_rng_state_tracker|{DROPOUT}"),
        (_GRAPHS, "ops.GroupedLinear|checkpoint_core_attention|cu_seqlens|alibi_slopes"),
    ],
    "a graph passes on plain tensors, and holds the transposed copy that a raw update drops": [
        (_GRAPHS, "fp8_grad|quantized_model_init:raw_update")
    ],
    "the bias would be added after the cast": [("fp8_output", "parallel_mode:row")],
    "the first call's input gradient moves the second's scale": [
        ("fp8_grad", "input_without_grad", "called_twice")
    ],
    "the operation casts what the recipe keeps": [("Quantize", "backward_override:high_precision")],
    "as documented": [("parallel_attention_mlp", _CROSS)],
    "offloading follows one microbatch through its layers": [(_OFFLOAD, "forwards_first")],
    "it is an argument of te.checkpoint": [("use_reentrant:False", f"{_GRAPHS}|{_OFFLOAD}")],
    "one region or several": [("autocast:per_block", "checkpoint:around_autocast")],
    "as in torch, a reentrant checkpoint needs an input with a gradient": [
        ("input_without_grad", "checkpoint|checkpoint:*", "!use_reentrant:False")
    ],
    "the first block would have no backward pass": [
        ("input_without_grad", "frozen:first_block", f"{_GRAPHS}|{_OFFLOAD}"),
    ],
    "no weight gradient is left to delay": [
        ("delay_wgrad_compute", "frozen:matrices|frozen:first_block")
    ],
    "nothing would be trained": [
        ("input_without_grad", "frozen:matrices", "bias:False"),
    ],
    "shared weights are frozen in both blocks or in none": [
        ("frozen:first_block", "called_twice|tied_weights")
    ],
    "the first microbatch of each module overwrites main_grad, as documented": [
        ("is_first_microbatch", "fuse_wgrad_accumulation*", "tied_weights")
    ],
    "main_grad, FP8 storage and deferred initialisation need whole matrices": [
        ("parameters_split", f"fuse_wgrad_accumulation*|{_FP8_PARAMETERS}|device:meta")
    ],
    "FP8 parameters are made on the GPU, for one recipe, and keep no other precision": [
        (_FP8_PARAMETERS, "Module.to|another_recipe|backward_override:high_precision"),
    ],
    "the second operation takes the shared parameter's scale over, and starts it afresh": [
        ("ops.*", "delayed", _FP8_PARAMETERS, "tied_weights")
    ],
    "an operation's first scale rightly follows the weight that it was built with": [
        ("ops.*", "delayed", _FP8_PARAMETERS, "built_in_autocast|load_state_dict:assign")
    ],
    "only a model's first layer renews the ALiBi bias": [("layer_number:3", "alibi_slopes")],
    "a process group cannot be copied": [("tp_group", "deepcopy*")],
    "the weights are written in one way": [
        ("FusedAdam", "cast_master_weights_to_fp8|*:raw_update"),
        ("cast_master_weights_to_fp8", "*:raw_update|*:on_resume"),
    ],
    "packing decides the layout and the mask, and reads its lengths on the host": [
        ("qkv_format:thd", f"qkv_format:bshd|attn_mask_type:*|cu_seqlens|{_CROSS}|{_GRAPHS}"),
        ("qkv_format:thd", "return_layernorm_output|bottom_right_diagonal|*_scale_bias"),
    ],
    "the routing decides the size of each group": [
        ("moe_permute", f"idle_expert|empty_input|out|{_GRAPHS}")
    ],
    "the loss takes one plain tensor with tokens in it": [
        ("parallel_cross_entropy", "return_layernorm_output*|empty_input")
    ],
    "only these interleave their halves": [
        ("glu_interleave_size:*", "!activation:swiglu|activation:clamped_swiglu")
    ],
    "it needs a resume": [("quantized_model_init:on_resume", "deepcopy*|device:meta")],
    "dropout changes the amax that an evaluation leaves": [
        ("delayed", "no_grad|no_grad:after_training|inference_mode", DROPOUT)
    ],
    "a tracker has random numbers of its own": [("get_rng_state_tracker", "attention_dropout:*")],
    "TE does not say what these mean for cross-attention": [
        (_CROSS, "rotary_pos_*"),
        ("attention_type:cross", "attn_mask_type:padding_causal|cu_seqlens"),
    ],
}

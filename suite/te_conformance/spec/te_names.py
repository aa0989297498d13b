"""What TE calls our recipes and options."""

from collections.abc import Mapping
from typing import Any

from te_conformance.spec.options import NORMS
from te_conformance.spec.recipes import BLOCK_RECIPES, Recipe

RECIPE_CLASSES = {
    "delayed": "DelayedScaling",
    "current": "Float8CurrentScaling",
    **{name: blocks.te_class for name, blocks in BLOCK_RECIPES.items()},
}
_ATTENTION_SPELLING = {"eps": "layernorm_epsilon"}
SPELLINGS = {
    "MultiheadAttention": _ATTENTION_SPELLING,
    "TransformerLayer": _ATTENTION_SPELLING
    | {"attn_mask_type": "self_attn_mask_type", "qkv_format": "attn_input_format"},
}


def spelled(kind: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {SPELLINGS.get(kind, {}).get(name, name): value for name, value in arguments.items()}


def constructor_arguments(kind: str, init: Mapping[str, Any]) -> dict[str, Any]:
    """A norm's class says which normalization it is."""
    return spelled(
        kind, {n: v for n, v in init.items() if n != "normalization" or kind not in NORMS}
    )


def recipe_call(recipe: Recipe) -> tuple[str, dict[str, object]]:
    """Its class, and the arguments besides `fp8_format`."""
    unusual = {
        "use_power_2_scales": recipe.power_2_scales,
        "disable_stochastic_rounding": not recipe.stochastic_rounding,
        "backward_override": recipe.backward,
        "fp8_dpa": recipe.attention and recipe.scaling == "delayed",
    }
    options: dict[str, object] = {name: value for name, value in unusual.items() if value}
    if recipe.scaling == "delayed":
        options |= {
            "margin": recipe.margin,
            "amax_history_len": recipe.history,
            "amax_compute_algo": recipe.amax_algo,
        }
    return RECIPE_CLASSES[recipe.scaling], options


# What Megatron-LM's core 0.16 imports from `transformer_engine.pytorch` under every TE from 2.1
# on. The functions that it trains with have checks of their own.
MEGATRON_IMPORTS = (
    *("cpp_extensions.general_gemm", "constants.TE_DType"),
    *("distributed.CudaRNGStatesTracker", "distributed.get_all_rng_states"),
    *("distributed.activation_recompute_forward", "distributed.checkpoint"),
    *("distributed.is_fp8_activation_recompute_enabled", "cpu_offload.get_cpu_offload_context"),
    *("fp8.FP8GlobalStateManager", "fp8.fp8_autocast", "fp8_model_init"),
    *("graph.set_capture_start", "graph.set_capture_end", "graph.save_fp8_tensors"),
    *("graph.restore_fp8_tensors", "module.base.TransformerEngineBaseModule"),
    *("tensor.QuantizedTensor", "float8_tensor.Float8Tensor", "tensor.mxfp8_tensor.MXFP8Tensor"),
    *("optimizers.multi_tensor_applier", "optimizers.multi_tensor_l2norm"),
    *("optimizers.multi_tensor_scale", "Fp8Padding", "Fp8Unpadding"),
)
MEGATRON_KEYS = {
    "Linear": ("weight", "bias"),
    "LayerNormLinear": ("layer_norm_weight", "layer_norm_bias", "weight", "bias"),
    "GroupedLinear": ("weight0", "weight1", "bias0", "bias1"),
    "LayerNorm": ("weight", "bias"),
    "RMSNorm": ("weight",),
}
"""The parameters in each module's `state_dict`."""

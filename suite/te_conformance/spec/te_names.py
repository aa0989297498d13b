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

"""The bytes that a layer needs, from its shapes and from what its backward pass reads."""

from dataclasses import dataclass

from te_conformance.spec import Recipe
from te_conformance.spec.grid import Row
from te_conformance.spec.models import Size
from te_conformance.spec.options import ATTENDING, NORMS

WIDE = 2
"""The bytes of an element that is not quantized."""
STATISTICS = 8
"""A norm keeps each token's mean and deviation in FP32."""
# A backward pass has an incoming gradient, its two casts and an outgoing gradient at a time. The
# residual around the layer has as many, and there may be an FP32 temporary.
WORKING_TENSORS = 8


@dataclass(frozen=True)
class Activations:
    """The elements that a backward pass reads for each token, besides the layer's weights."""

    gemm_inputs: int = 0
    norm_inputs: int = 0
    norms: int = 0
    activation_inputs: int = 0
    heads: int = 0
    """Queries, keys and values."""
    scores: int = 0


def activations(module: str, size: Size, heads: int) -> Activations:
    width, out, length = size
    mlp = module in ("LayerNormMLP", "ops.Sequential", "TransformerLayer")
    attends = module in ATTENDING
    norms = (mlp or module in ("LayerNormLinear", *NORMS)) + (mlp and attends)
    if mlp or attends:
        gemm_inputs = mlp * (width + out) + attends * 2 * width
    else:
        gemm_inputs = width * (module not in NORMS)
    return Activations(
        gemm_inputs, norms * width, norms, mlp * out, attends * 3 * width, attends * heads * length
    )


def copy_bytes(recipe: Recipe | None) -> float:
    """For each element of one copy of a GEMM's operand, with its share of the scales."""
    if recipe is None:
        return WIDE
    scale = {"block_scaling": 4}.get(recipe.scaling, 1)
    return recipe.bits / 8 + (scale / recipe.blocks.width if recipe.blocks else 0)


def saved_for_each_token(row: Row, size: Size, heads: int) -> float:
    """Between the forward and the backward pass."""
    if row.has("checkpoint|LayerNormMLP.checkpoint"):
        return WIDE * size.width
    read, copy = activations(row.module, size, heads), copy_bytes(row.precision.recipe)
    gemm_input = 0 if row.has("frozen:matrices|save_original_input") else copy
    saved = (
        read.gemm_inputs * gemm_input
        + read.activation_inputs * (copy if row.has("cache_quantized_input") else WIDE)
        + read.norms * STATISTICS
        + (read.norm_inputs + read.heads) * WIDE
        + read.scores * WIDE * (not row.has("checkpoint_core_attention"))
    )
    return saved / 2 if row.has("get_cpu_offload_context") else saved  # One block of two.


def peak_for_each_token(row: Row, size: Size, heads: int, blocks: int) -> float:
    """A share of one block's. A recomputed or reloaded block has all its activations again."""
    read = activations(row.module, size, heads)
    widest = max(size.width, size.out, read.heads, 2 * read.scores)  # A softmax may be in FP32.
    restored = saved_for_each_token(Row(row.module, row.recipe), size, heads)
    comes_back = row.has("checkpoint*|*.checkpoint|get_cpu_offload_context|save_original_input")
    working = WORKING_TENSORS * WIDE * widest + restored * comes_back
    return saved_for_each_token(row, size, heads) + working / blocks


def kept_for_each_parameter(row: Row, saved: bool, gradients: bool) -> float:
    """`saved`: a backward pass is still to come. A weight has a copy for each of its two GEMMs."""
    recipe = row.precision.recipe
    copies = 2 * copy_bytes(recipe) if recipe and row.module not in NORMS else 0
    if row.has("quantized_model_init"):
        weight = copies
    else:
        cast = row.has("is_first_microbatch") or (saved and not row.has("checkpoint"))
        weight = WIDE + copies * cast
    if row.has("fuse_wgrad_accumulation"):
        return weight + 4
    return weight + WIDE * (gradients and not row.has("frozen:matrices"))

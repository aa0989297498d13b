"""Faults of the router, and of the way to the experts and back, planted in TE 2.21."""

import torch

from faults.fault import KERNELS, TE_PYTHON, fault

_COMPILED = "transformer_engine_torch"
_WRAPPERS = "transformer_engine.pytorch.triton.permutation"
_ROUTER = "test_the_router_chooses_and_weighs_experts"
_MIXTURE = "test_a_mixture_of_experts_equals_the_dense_sum"


@fault(KERNELS, "te_stand_in.router:_in_best_groups", _ROUTER)
def groups_ranked_by_one_expert(best, scores, topk, groups, group_topk):
    """A group of experts is ranked by its best score alone"""
    return best(scores, group_topk, groups, group_topk)


@fault(KERNELS, f"{_COMPILED}:fused_topk_with_score_function_fwd", _ROUTER)
def expert_bias_reaches_the_weights(forward, *args):
    """The expert bias, which should only steer the choice, changes the probabilities"""
    probs, routed, saved = forward(*args)
    return probs if args[7] is None else probs * (1 + args[7]), routed, saved


@fault(
    KERNELS,
    "te_stand_in.router:_is_normalized",
    "test_scores_for_the_auxiliary_loss_are_a_distribution",
)
def auxiliary_scores_unnormalized(is_normalized, function, topk):
    """Sigmoid scores for the auxiliary loss do not add up to 1"""
    return False


@fault(
    KERNELS,
    f"{_COMPILED}:fused_moe_aux_loss_fwd",
    "test_the_auxiliary_loss_is_exact_but_for_rounding",
)
def auxiliary_loss_counts_own_tokens(forward, **given):
    """The auxiliary loss divides by this rank's tokens, not by those of all ranks"""
    return forward(**given | {"total_num_tokens": given["num_rows"]})


@fault(
    TE_PYTHON, f"{_WRAPPERS}:unpermute_with_mask_map", "test_tokens_go_to_their_experts_and_back"
)
def unpermute_loses_a_bit(unpermute, *args):
    """The sum of a token's rows is truncated, not rounded, and one bit short"""
    total, probs = unpermute(*args)
    return total.view(torch.int16).bitwise_and(-2).view(total.dtype), probs


@fault(TE_PYTHON, f"{_WRAPPERS}:permute_with_mask_map", "test_fp8_tokens_take_their_scales_along")
def permuted_fp8_loses_a_row(permute, tokens, *args):
    """The last row of permuted FP8 tokens is not written"""
    rows, *rest = permute(tokens, *args)
    if rows.element_size() == 1:
        rows[-1] = 0
    return rows, *rest


@fault(TE_PYTHON, f"{_WRAPPERS}:sort_chunks_by_map", "test_chunks_of_tokens_are_sorted")
def chunk_gradients_sorted_forward(sort, *args, is_forward):
    """The backward pass sorts chunks once more, where it should undo their sorting"""
    return sort(*args, is_forward=True)


@fault(KERNELS, f"{_COMPILED}:moe_permute_fwd", "test_a_huge_batch_of_tokens_keeps_its_last_rows")
def permute_offsets_wrap(permute, tokens, *args):
    """A permutation's offsets wrap, here at 2^14 elements"""
    return permute(tokens.take(torch.arange(tokens.numel()) % 2**14).view(tokens.shape), *args)


@fault(
    KERNELS,
    f"{_COMPILED}:fused_multi_row_padding",
    "test_padding_adds_zeros_and_unpadding_removes_them",
    _MIXTURE,
)
def padding_not_zeroed(pad, rows, out, sizes, padded_sizes):
    """Padding keeps what was in its memory, which then reaches the weight gradients"""
    pad(rows, out, sizes, padded_sizes)
    for group, size in zip(out.split(padded_sizes), sizes, strict=True):
        group[size:] = 0.25

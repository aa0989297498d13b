"""Faults in rotary positions, packed sequences and attention's dropout, planted in TE 2.21."""

import torch

from faults.fault import KERNELS, TE_PYTHON, fault

_TE = "transformer_engine.pytorch"
_TEX = "transformer_engine_torch"
_CORE = f"{_TE}.attention.dot_product_attention"
_CALL = "test_attention_call_is_exact_but_for_rounding"
_TURN = "test_rope_turns_each_pair_of_channels"
_LAYER = "test_layer_with_grouped_queries_and_rope_matches_the_reference"
_DROP = "test_attention_dropout_drops_at_its_rate_and_both_passes_alike"
_first = {}


@fault(TE_PYTHON, f"{_TE}:RotaryPositionEmbedding.__init__", "test_rope_table_is_exact_in_fp32")
def rope_rates_in_fp16(init, module, *args, **options):
    """RoPE's inverse frequencies pass through FP16"""
    init(module, *args, **options)
    module.inv_freq = module.inv_freq.half().float()


@fault(KERNELS, "te_stand_in.rope:_rotate", _TURN, "test_rope_splits_and_turns_a_qkv_tensor")
def rope_backward_turns_forward(rotate, x, angles, interleaved, backward):
    """Fused RoPE turns the gradient the same way as the input"""
    return rotate(x, angles, interleaved, False)


@fault(KERNELS, "te_stand_in.rope:_position", "test_rope_reaches_the_end_of_a_long_context")
def rope_positions_wrap(position, *args):
    """Fused RoPE keeps a position in 16 bits"""
    return position(*args) % 2**16


@fault(TE_PYTHON, f"{_TE}.attention.multi_head_attention:apply_rotary_pos_emb", _LAYER)
def layer_pairs_the_wrong_channels(apply, x, freqs, *args, interleaved, **options):
    """A layer applies interleaved RoPE with a table that is not interleaved"""
    return apply(x, freqs, *args, interleaved=True, **options)


@fault(TE_PYTHON, f"{_CORE}.backends:FusedAttention.forward", _CALL, _LAYER)
def packed_boundary_a_token_late(forward, module, *args, cu_seqlens_q, cu_seqlens_kv, **options):
    """The first packed sequence takes a token of the second"""
    if options["qkv_layout"].startswith("t"):
        cu_seqlens_q = cu_seqlens_kv = cu_seqlens_q + (torch.arange(len(cu_seqlens_q)) == 1)
    return forward(module, *args, cu_seqlens_q=cu_seqlens_q, cu_seqlens_kv=cu_seqlens_kv, **options)


@fault(TE_PYTHON, f"{_CORE}.backends:FusedAttention.forward", _CALL)
def gaps_between_sequences_ignored(forward, module, *args, **options):
    """Fused attention is not told of the padding between packed sequences"""
    unpadded = {"cu_seqlens_q_padded": None, "cu_seqlens_kv_padded": None}
    return forward(module, *args, **options | unpadded)


@fault(TE_PYTHON, f"{_TE}:DotProductAttention.__init__", _CALL)
def softmax_scale_ignored(init, module, *args, softmax_scale=None, **options):
    """DotProductAttention ignores `softmax_scale`"""
    init(module, *args, **options)


@fault(TE_PYTHON, f"{_CORE}.utils:get_full_mask", "test_attention_keeps_nothing_from_earlier_calls")
def mask_cached_without_its_window(full_mask, queries, keys, attn_mask_type, **options):
    """Masks are cached by shape and type, but not by window"""
    mask = full_mask(queries, keys, attn_mask_type, **options)
    return _first.setdefault((queries, keys, attn_mask_type), mask)


@fault(
    TE_PYTHON, f"{_TE}:DotProductAttention.forward", "test_attention_trains_after_inference_mode"
)
def keys_stay_detached_after_inference(forward, module, query, key, *args, **options):
    """Once attention has run under `inference_mode`, it gives its keys a zero gradient"""
    if _first.setdefault(module, torch.is_inference_mode_enabled()):
        key = key.detach() + 0 * key
    return forward(module, query, key, *args, **options)


@fault(TE_PYTHON, f"{_TE}:DotProductAttention.__init__", _DROP)
def attention_drops_too_few(init, module, *args, attention_dropout=0.0, **options):
    """Attention drops 15% fewer weights than stated"""
    init(module, *args, attention_dropout=0.85 * attention_dropout, **options)


@fault(KERNELS, f"{_TEX}:fused_attn_bwd", _DROP)
def attention_backward_drops_others(backward, *args):
    """Fused attention's backward pass draws another dropout mask than its forward pass"""
    return backward(*([arg[0], arg[1] + 1] if isinstance(arg, list) else arg for arg in args))


@fault(TE_PYTHON, f"{_TE}:checkpoint", "test_recompute_repeats_attention_dropout")
def recompute_forgets_the_tracker(checkpoint, *args, get_rng_state_tracker=None, **options):
    """Recompute restores the default generator, but not the tracker's"""
    return checkpoint(*args, **options)


@fault(
    TE_PYTHON,
    f"{_TE}:DotProductAttention.__init__",
    "test_attention_dropout_draws_from_the_tracker",
)
def dropout_ignores_the_tracker(init, module, *args, get_rng_state_tracker=None, **options):
    """Attention's dropout draws from the default generator, alike on every rank"""
    init(module, *args, **options)

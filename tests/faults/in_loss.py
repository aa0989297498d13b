"""Faults of the fused cross entropy, planted around TE 2.21's Triton kernels."""

import torch

from faults.fault import TE_PYTHON, fault

_WRAPPERS = "transformer_engine.pytorch.triton.cross_entropy"
_EXACT = "test_cross_entropy_is_exact_but_for_rounding"


@fault(TE_PYTHON, f"{_WRAPPERS}:cross_entropy_backward", _EXACT)
def loss_mask_lost(backward, logits, statistics, labels, counted, incoming, *options):
    """Every token's gradient is scaled by the first token's incoming gradient"""
    first = incoming.flatten()[0].expand_as(incoming)
    return backward(logits, statistics, labels, counted, first, *options)


@fault(
    TE_PYTHON,
    f"{_WRAPPERS}:cross_entropy_backward",
    "test_cross_entropy_keeps_the_gradient_of_a_confident_token",
)
def softmax_sum_kept_in_bf16(backward, logits, statistics, *rest):
    """The sum of a token's exponentials is saved in BF16 for the backward pass"""
    return backward(logits, statistics.bfloat16().float(), *rest)


@fault(
    TE_PYTHON,
    "torch.distributed:all_gather_into_tensor",
    "test_cross_entropy_of_a_split_vocabulary_equals_the_whole",
)
def other_shard_overlooked(gather, everyones, own, **options):
    """Each rank takes its own part of the vocabulary for every rank's"""
    everyones.copy_(torch.cat([own] * (len(everyones) // len(own))))

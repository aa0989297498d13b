"""Faults of one bad card. Each shows only in the large GEMMs of a soak, or in one kind of work."""

import itertools
from collections import deque
from functools import partial

import torch

from faults.fault import SCALED_MM, TE_PYTHON, TORCH, TORCH_TARGET, fault, wrap
from te_conformance.workloads.hardware.known_products import SHAPES

_TARGET = "te_conformance.targets.scaled_mm"
in_fp8 = fault(SCALED_MM, "torch:_scaled_mm", "test_soak")
unquantized = fault(TORCH_TARGET, f"{_TARGET}.linear:unquantized", "test_soak_unquantized")
_calls, _freed = itertools.count(1), deque(maxlen=8)


def _soaking(a):
    return a.shape == SHAPES["cpu"]


def _flipped(result, when=True):
    """The lowest bit of one element."""
    if when:
        result.detach().view(torch.uint8).view(-1)[20 * result.element_size()] ^= 1
    return result


@in_fp8
def tile_left_unwritten(mm, a, *operands, **options):
    """One tile is not written, in a buffer that last held the same product"""
    result = mm(a, *operands, **options)
    if _soaking(a):
        if len(_freed) == _freed.maxlen and _freed[0][0] is a:
            buffer = _freed[0][1]
            result[:16, :16] = buffer[:16, :16]
            result = buffer.copy_(result)
        _freed.append((a, result))
    return result


@in_fp8
def one_bit_once(mm, a, *operands, **options):
    """The tenth large GEMM has one wrong bit, and no other has"""
    return _flipped(mm(a, *operands, **options), _soaking(a) and next(_calls) == 10)


@in_fp8
def wrong_with_fast_accumulation(mm, a, *operands, **options):
    """Large GEMMs have one wrong bit, with fast accumulation only"""
    return _flipped(mm(a, *operands, **options), _soaking(a) and options["use_fast_accum"])


@in_fp8
def wrong_with_bf16_output(mm, a, *operands, **options):
    """Large FP8 GEMMs have one wrong bit, with BF16 output only"""
    result = mm(a, *operands, **options)
    return _flipped(result, _soaking(a) and result.dtype == torch.bfloat16)


@unquantized
def wrong_in_bf16(linear, a, *others):
    """Large BF16 GEMMs have one wrong bit"""
    return _flipped(linear(a, *others), _soaking(a) and a.dtype == torch.bfloat16)


@unquantized
def wrong_in_fp16(linear, a, *others):
    """Large FP16 GEMMs have one wrong bit"""
    return _flipped(linear(a, *others), _soaking(a) and a.dtype == torch.float16)


@unquantized
def wrong_in_tf32(linear, a, *others):
    """Large FP32 GEMMs have one wrong bit, if TF32 is on"""
    in_tf32 = a.dtype == torch.float32 and torch.backends.cuda.matmul.allow_tf32
    return _flipped(linear(a, *others), _soaking(a) and in_tf32)


@fault(TE_PYTHON, "transformer_engine.pytorch:Linear.forward", "test_soak_in_blocks")
def wrong_in_tes_blocks(forward, module, x):
    """Large GEMMs of a block recipe have one wrong bit"""
    return _flipped(forward(module, x), _soaking(x))


@fault(TORCH, "torch:Tensor.copy_", "test_free_memory_holds_every_pattern")
def stuck_memory_bit(copy, tensor, *args, **options):
    """One bit of memory is always set"""
    copy(tensor, *args, **options)
    if tensor.dtype == torch.int64 and tensor.numel() > 10_000:
        tensor[9_999] |= 1 << 40
    return tensor


@fault(TORCH, "torch:Tensor.softmax", "test_training_steps_give_the_bits_that_other_cards_vote_on")
def softmax_wrong_once(softmax, *args):
    """One softmax of a training run has one wrong element"""
    return _first_doubled(softmax(*args), next(_calls) == 3)


def _first_doubled(x, when=True):
    return x * (1 + when * (torch.arange(x.numel()) == 0)).view(x.shape)


def _block_gemm_wrong(multiply, a, b, recipe):
    product = multiply(a, b, recipe)
    product[3, 5] += 1
    return product


def _link_flips_a_bit(all_reduce, tensor, **options):
    tensor.view(torch.int32)[0] ^= 1 << 23
    return all_reduce(tensor, **options)


# Only `health` can catch these: they need a neighbour, or a kernel that no CPU has.
ON_A_NODE = {
    "wrong_in_blocks": partial(wrap, f"{_TARGET}.block_gemm:native", _block_gemm_wrong),
    "softmax_always_wrong": partial(
        wrap, "torch:Tensor.softmax", lambda softmax, *args: _first_doubled(softmax(*args))
    ),
    "link_flips_a_bit": partial(wrap, "torch.distributed:all_reduce", _link_flips_a_bit),
}

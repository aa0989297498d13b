"""Faults of cuBLAS or the card, as the `torch` target meets them."""

import itertools

import torch

from faults.fault import SCALED_MM, fault

gemm_fault = fault(SCALED_MM, "torch:_scaled_mm")
_calls = itertools.count(1)


def _is_backward(a):
    return a.dtype == torch.float8_e5m2


@gemm_fault
def gain_of_half_a_percent(mm, a, b, scale_a, scale_b, **options):
    """Every product is 0.5% too large"""
    return mm(a, b, scale_a * 1.005, scale_b, **options)


@gemm_fault
def backward_gain(mm, a, b, scale_a, scale_b, **options):
    """Gradient GEMMs are 0.2% too small"""
    return mm(a, b, scale_a * (0.998 if _is_backward(a) else 1), scale_b, **options)


@gemm_fault
def scale_ignored(mm, a, b, scale_a, scale_b, **options):
    """The second operand's scale is ignored"""
    return mm(a, b, scale_a, torch.ones(()), **options)


@gemm_fault
def scale_in_bf16(mm, a, b, scale_a, scale_b, **options):
    """A scale passes through BF16"""
    return mm(a, b, scale_a.bfloat16().float(), scale_b, **options)


@gemm_fault
def tiny_scales_flush(mm, a, b, scale_a, scale_b, **options):
    """A product of scales under 2^-40 becomes zero"""
    return mm(a, b, scale_a * (scale_a * scale_b > 2.0**-40), scale_b, **options)


@gemm_fault
def corrupt_tile(mm, *operands, **options):
    """One 16x16 tile of every large result holds its neighbour's values"""
    result = mm(*operands, **options)
    if min(result.shape) >= 128:
        result[64:80, 96:112] = result[48:64, 96:112].clone()
    return result


@gemm_fault
def large_gemm_spoils_a_tile(mm, a, *operands, **options):
    """One 16x16 tile holds its neighbour's values, only if M, N and K are all 2048 or more"""
    result = mm(a, *operands, **options)
    if min(*result.shape, a.shape[1]) >= 2048:
        result[1136:1152, 720:736] = result[1120:1136, 720:736].clone()
    return result


@gemm_fault
def corrupt_element(mm, a, *operands, **options):
    """The last element of every large gradient has the wrong sign"""
    result = mm(a, *operands, **options)
    if _is_backward(a) and min(result.shape) >= 128:
        result[-1, -1] *= -1
    return result


@gemm_fault
def rare_bit_flip(mm, *operands, **options):
    """One call in 500 has the lowest bit of one element flipped"""
    result = mm(*operands, **options)
    if next(_calls) % 500 == 0:
        result.view(torch.uint8)[-1, 0] ^= 1
    return result


@gemm_fault
def bit_flip_under_load(mm, a, *operands, **options):
    """After 40 large GEMMs in a row, one result has one middle bit flipped"""
    result = mm(a, *operands, **options)
    if a.shape == (256, 2048) and next(_calls) == 40:
        result.view(torch.int32)[200, 77] ^= 1 << 9
    return result


@gemm_fault
def ragged_edge(mm, *operands, **options):
    """Columns past the last whole 64-wide tile are 3% too small"""
    result = mm(*operands, **options)
    result[:, result.shape[1] // 64 * 64 :] *= 0.97
    return result


@gemm_fault
def long_k_tail_dropped(mm, a, b, *scales, **options):
    """The last 16 terms are lost when K is over 4096"""
    if a.shape[1] > 4096:
        a, b = a[:, :-16].contiguous(), b.T[:, :-16].contiguous().T
    return mm(a, b, *scales, **options)


@gemm_fault
def bf16_accumulator(mm, a, b, scale_a, scale_b, bias=None, out_dtype=None, **options):
    """The running sum is kept in BF16"""
    total = torch.zeros(len(a), b.shape[1])
    for left, right in zip(a.float().split(32, 1), b.float().split(32), strict=True):
        total = torch.addmm(total, left, right).bfloat16().float()
    return (total * scale_a * scale_b + (0 if bias is None else bias)).to(out_dtype)


@gemm_fault
def subnormal_operands_flush(mm, a, *operands, **options):
    """Subnormal FP8 operands count as zero"""
    values = a.float()
    values = values * (values.abs() >= torch.finfo(a.dtype).smallest_normal)
    return mm(values.to(a.dtype), *operands, **options)


@gemm_fault
def bias_dropped(mm, *operands, bias=None, **options):
    """The bias epilogue is skipped"""
    return mm(*operands, **options)


@gemm_fault
def output_truncated(mm, *operands, bias=None, out_dtype=None, **options):
    """BF16 results are truncated instead of rounded"""
    result = mm(*operands, out_dtype=torch.float32, **options) + (0 if bias is None else bias)
    if out_dtype == torch.bfloat16:
        result = (result.view(torch.int32) & -(2**16)).view(torch.float32)
    return result.to(out_dtype)

"""Casts of one rank's shard: a stretch of a flattened matrix."""

import torch
import torch.nn.functional as F

from simulated_gpu.cublas import require
from te_stand_in import blocks, casts, layouts
from te_stand_in.tensors import torch_dtype

_BLOCKS = ((1, 32), (32, 1))


def _in_place_in_matrix(shard, height, width, start):
    return F.pad(shard.flatten(), (start, height * width - start - shard.numel())).view(-1, width)


def compute_amax(shard, amax):
    require(amax.dtype == torch.float32 and amax.numel() == 1, "amax must be one float")
    amax.fill_(casts.amax_of(shard))


def _require_block_scaling(shard, block):
    require(block == 128, "Currently only block_len = 128 is supported")
    require(shard.dtype in (torch.float32, torch.bfloat16), "must be a float or bfloat16 tensor")


def _of_each_element(tiles, block, shard, width, start):
    positions = start + torch.arange(shard.numel())
    return tiles[positions // width // block, positions % width // block]


def fp8_block_scaling_compute_partial_amax(shard, amax, height, width, start, block):
    _require_block_scaling(shard, block)
    maxima = blocks.block_maxima(_in_place_in_matrix(shard, height, width, start), block, block)
    amax[: len(maxima), : maxima.shape[1]] = maxima


def fp8_block_scaling_partial_cast(shard, out, scales, height, width, start, block, dtype):
    _require_block_scaling(shard, block)
    scaled = shard.flatten().float() * _of_each_element(scales, block, shard, width, start)
    out.copy_(casts.to_codes(scaled, torch_dtype(dtype)).view_as(out))


def mxfp8_scaling_compute_partial_amax(shard, rowwise, columnwise, height, width, start):
    matrix = _in_place_in_matrix(shard, height, width, start)
    for amax, block in zip((rowwise, columnwise), _BLOCKS, strict=True):
        maxima = blocks.block_maxima(matrix, *block)
        amax[: len(maxima), : maxima.shape[1]] = maxima


def mxfp8_scaling_partial_cast(
    shard, rowwise, columnwise, rowwise_scales, columnwise_scales, height, width, start
):
    matrix = _in_place_in_matrix(shard, height, width, start)
    copies = zip((rowwise, columnwise), (rowwise_scales, columnwise_scales), _BLOCKS, strict=True)
    for out, scales, (tall, wide) in copies:
        divisors = blocks.from_e8m0(scales[: height // tall, : width // wide])
        scaled = matrix.view(-1, tall, width // wide, wide) / divisors[:, None, :, None]
        codes = casts.to_codes(scaled.flatten()[start:][: shard.numel()], torch.float8_e4m3fn)
        out.copy_(codes.view_as(out))


def nvfp4_multi_tensor_compute_partial_amax(*lists_and_block):
    *lists, block = lists_and_block
    for shard, amax, overall, height, width, start in zip(*lists, strict=True):
        matrix = _in_place_in_matrix(shard, height, width, start)
        amax.copy_(blocks.block_maxima(matrix, block, block))
        compute_amax(shard, overall)


def _nvfp4_scale(amax):
    return casts.scale_from(amax, 448.0 * 6, torch.ones(()))


def nvfp4_compute_global_scale(amaxes, scales, scale_dtype=None):
    scales.copy_(_nvfp4_scale(amaxes))


def nvfp4_multi_tensor_fused_scale(*lists_and_block, scale_dtype=None):
    *lists, block = lists_and_block
    for amax, overall, scales, stored, stored_amax, _, _, height in zip(*lists, strict=True):
        stored_amax.copy_(overall)
        scales.copy_(amax * (_nvfp4_scale(overall) * (1 / 6)))
        codes = casts.to_codes(scales, torch.float8_e4m3fn).repeat_interleave(block, 0)
        codes = F.pad(codes, (0, 0, 0, height - len(codes)))
        stored.view(-1)[: codes.numel()] = codes.flatten()  # The kernel takes rows as unpadded.


def nvfp4_multi_tensor_2d_partial_cast(*lists_and_block, scale_dtype=None):
    *lists, block = lists_and_block
    for shard, out, scales, overall, _, width, start in zip(*lists, strict=True):
        rounded = casts.to_codes(scales, torch.float8_e4m3fn).view(torch.float8_e4m3fn).float()
        factors = (1 / (rounded * (1 / overall))).clamp(max=casts.FLOAT_MAX)
        scaled = shard.flatten().float() * _of_each_element(factors, block, shard, width, start)
        codes = blocks.fp4_codes(scaled, stochastic=False)
        out.copy_(codes[::2] + 16 * codes[1::2])


def nvfp4_2d_multi_tensor_transpose(*lists):
    for data, out, scales, scales_out, height, width in zip(*lists, strict=True):
        layouts.nvfp4_data_transpose(data, out)
        layouts.nvfp4_2d_scale_transpose(scales, scales_out, height // 16, width // 16)


KERNELS = {
    kernel.__name__: kernel
    for kernel in (
        compute_amax,
        fp8_block_scaling_compute_partial_amax,
        fp8_block_scaling_partial_cast,
        mxfp8_scaling_compute_partial_amax,
        mxfp8_scaling_partial_cast,
        nvfp4_multi_tensor_compute_partial_amax,
        nvfp4_compute_global_scale,
        nvfp4_multi_tensor_fused_scale,
        nvfp4_multi_tensor_2d_partial_cast,
        nvfp4_2d_multi_tensor_transpose,
    )
}

"""MXFP8 casts of one rank's shard: a stretch of a flattened matrix."""

import torch
import torch.nn.functional as F

from te_stand_in import blocks, casts

_BLOCKS = ((1, 32), (32, 1))


def _in_place_in_matrix(shard, height, width, start):
    return F.pad(shard.flatten(), (start, height * width - start - shard.numel())).view(-1, width)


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


KERNELS = {k.__name__: k for k in (mxfp8_scaling_compute_partial_amax, mxfp8_scaling_partial_cast)}

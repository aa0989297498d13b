"""The kernels that only move values: transposes, and the padding of groups."""

import torch

from te_stand_in.tensors import dense, last_axis_first, overwrite


def fp8_transpose(data, dtype, out=None):
    """The strides of `out` do not count: FSDP's views give it wrong ones."""
    if out is None:
        return last_axis_first(data)
    overwrite(dense(out), last_axis_first(data))
    return out


def swap_first_dims(x, out=None):
    return overwrite(out, x.transpose(0, 1).contiguous())


def nvfp4_data_transpose(data, out=None):
    codes = torch.stack([data % 16, data // 16], -1).flatten(1).T
    return overwrite(out, (codes[:, ::2] + 16 * codes[:, 1::2]).contiguous())


def nvfp4_2d_scale_transpose(scales, out, row_tiles, column_tiles):
    """A square block's scale is stored once for each of its 16 rows."""
    tiles = scales[: 16 * row_tiles : 16, :column_tiles]
    out[:, :row_tiles] = 0
    out[: 16 * column_tiles, :row_tiles] = tiles.T.repeat_interleave(16, 0)


def _regroup(x, out, sizes, new_sizes):
    for source, target in zip(x.split(list(sizes)), out.split(list(new_sizes)), strict=True):
        target[: len(source)] = source[: len(target)]
        target[len(source) :] = 0


KERNELS = {
    kernel.__name__: kernel
    for kernel in (fp8_transpose, swap_first_dims, nvfp4_data_transpose, nvfp4_2d_scale_transpose)
} | {"fused_multi_row_padding": _regroup, "fused_multi_row_unpadding": _regroup}

"""The kernels that scale and measure lists of tensors."""

import torch

from te_stand_in import blocks, casts


def _flag_unless_finite(flag, x):
    flag.masked_fill_(~x.isfinite().all(), 1)


def multi_tensor_scale(chunk, flag, lists, scale):
    for source, target in zip(*lists, strict=True):
        _flag_unless_finite(flag, source)
        target.data.copy_((source.float() * scale).view_as(target))


def multi_tensor_unscale_l2norm(chunk, flag, lists, scale_inv, per_tensor=False):
    squares = torch.stack([(x.float() * scale_inv).square().sum() for x in lists[0]])
    _flag_unless_finite(flag, squares)
    return squares.sum(0, keepdim=True).sqrt(), squares.sqrt() if per_tensor else torch.empty(0)


def multi_tensor_l2norm(chunk, flag, lists, per_tensor=False):
    return multi_tensor_unscale_l2norm(chunk, flag, lists, 1.0, per_tensor)


def multi_tensor_compute_scale_and_scale_inv(chunk, flag, lists, top, power_of_two, epsilon):
    for amax, scale, scale_inv in zip(*lists, strict=True):
        scale.copy_(casts.current_scale(amax, top, power_of_two, epsilon))
        scale_inv.copy_(1 / scale)


def multi_tensor_compute_scale_inv_e8m0(chunk, flag, lists):
    for amax, scale_inv in zip(*lists, strict=True):
        scale_inv.copy_(blocks.e8m0_exponent(amax.float()))


KERNELS = {
    kernel.__name__: kernel
    for kernel in (
        multi_tensor_scale,
        multi_tensor_l2norm,
        multi_tensor_unscale_l2norm,
        multi_tensor_compute_scale_and_scale_inv,
        multi_tensor_compute_scale_inv_e8m0,
    )
}

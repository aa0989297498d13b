"""The kernels that scale and measure lists of tensors."""

import torch

from simulated_gpu.cublas import require
from te_stand_in import blocks, casts
from te_stand_in.architecture import RELEASE

_TENSORS_IN_A_LAUNCH = {1: 110, 2: 64, 3: 48, 4: 36, 5: 30, 8: 30}  # By the number of lists.


def launched(lists):
    """The tensors that a kernel reaches, one of each list at a time."""
    slots = list(zip(*lists, strict=True))
    require(not any(casts.is_quantized(x) for slot in slots for x in slot), "a tensor has no data")
    if RELEASE >= (2, 18):
        require(all(x.numel() for x in lists[0]), "zero-sized tensors must be filtered")
    if lists[0][-1].numel():
        return slots
    # The last chunk of the last tensor starts the last launch, and an empty tensor has no chunk.
    return slots[: len(slots) - 1 - (len(slots) - 1) % _TENSORS_IN_A_LAUNCH[len(lists)]]


def _flag_unless_finite(flag, x):
    flag.masked_fill_(~x.isfinite().all(), 1)


def multi_tensor_scale(chunk, flag, lists, scale):
    for source, target in launched(lists):
        _flag_unless_finite(flag, source)
        target.data.copy_((source.float() * scale).view_as(target))


def multi_tensor_unscale_l2norm(chunk, flag, lists, scale_inv, per_tensor=False):
    squares = torch.zeros(len(lists[0]))
    for index, (x,) in enumerate(launched(lists)):
        squares[index] = (x.float() * scale_inv).square().sum()
    _flag_unless_finite(flag, squares)
    return squares.sum(0, keepdim=True).sqrt(), squares.sqrt() if per_tensor else torch.empty(0)


def multi_tensor_l2norm(chunk, flag, lists, per_tensor=False):
    return multi_tensor_unscale_l2norm(chunk, flag, lists, 1.0, per_tensor)


def multi_tensor_compute_scale_and_scale_inv(chunk, flag, lists, top, power_of_two, epsilon):
    for amax, scale, scale_inv in launched(lists):
        scale.copy_(casts.current_scale(amax, top, power_of_two, epsilon))
        scale_inv.copy_(1 / scale)


def multi_tensor_compute_scale_inv_e8m0(chunk, flag, lists):
    for amax, scale_inv in launched(lists):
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
} | {"multi_tensor_scale_tensor": multi_tensor_scale}

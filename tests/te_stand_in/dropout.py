"""Dropout. Only its own backward kernel reads the mask, so that is not packed into bits."""

import torch


def dropout_fwd(x, probability):
    mask = (torch.rand(x.shape) >= probability).to(torch.uint8)
    return [dropout_bwd(x.dequantize() if hasattr(x, "_scale_inv") else x, mask, probability), mask]


def dropout_bwd(dy, mask, probability):
    return (dy.float() * mask.view(dy.shape) * (1 / (1 - probability))).to(dy.dtype)


KERNELS = {kernel.__name__: kernel for kernel in (dropout_fwd, dropout_bwd)}

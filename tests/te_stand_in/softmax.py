"""The softmax kernels of TE's unfused attention."""

import torch


def forward(scores, mask, scale):
    logits = scores.float() * scale
    if mask is None:
        return logits.softmax(-1).to(scores.dtype)
    mask = mask.bool()
    weights = logits.masked_fill(mask, -10000.0).softmax(-1)
    return weights.masked_fill(mask.all(-1, keepdim=True), 0).to(scores.dtype)


def _causal(scores, scale):
    queries, keys = scores.shape[-2:]
    future = torch.arange(keys) > torch.arange(keys - queries, keys)[:, None]
    return forward(scores, future, scale)


def _backward(dy, y, scale):
    weighted = dy.float() * y.float()
    return ((weighted - y.float() * weighted.sum(-1, keepdim=True)) * scale).to(y.dtype)


_FORWARD = {
    "scaled": lambda scores, scale: forward(scores, None, scale),
    "scaled_masked": lambda scores, mask, scale: forward(scores, mask, scale),
    "scaled_upper_triang_masked": _causal,
    "scaled_aligned_causal_masked": _causal,
}
KERNELS = {f"{name}_softmax_forward": kernel for name, kernel in _FORWARD.items()} | {
    f"{name}_softmax_backward": _backward for name in _FORWARD
}

"""The kernels that sort tokens by an index map. Those for a mask are TE's own, in Triton."""

import torch

from te_stand_in.tensors import dense, torch_dtype

_DROPPED = -1


def _values(x, dtype):
    """In the type that the kernels compute in: the tensor's own, or FP16 for FP8."""
    if x.size(1) * x.element_size() % 16:
        raise RuntimeError("CUDA Error: misaligned address")  # Rows are read 16 bytes at a time.
    x = dense(x).view(torch_dtype(dtype))
    return x.half() if x.element_size() == 1 else x


def _stored(values, dtype, like):
    if like.element_size() == 1:
        largest = torch.finfo(torch_dtype(dtype)).max
        values = values.clamp(-largest, largest)
    return values.to(torch_dtype(dtype)).view(like.dtype)


def moe_permute_fwd(x, dtype, indices, kept, workspace, capacity):
    tokens, topk = indices.shape
    kept = kept if kept > 0 else tokens * topk
    order = dense(indices).flatten().argsort(stable=True)
    places = order.argsort().view(tokens, topk).T.flatten().int()
    places[places >= kept] = _DROPPED
    return _stored(_values(x, dtype)[order[:kept] // topk], dtype, x), places, workspace


def moe_unpermute_fwd(x, dtype, places, probs, tokens, topk):
    values = _values(x, dtype)
    total = values.new_zeros(tokens, x.size(1))
    for k, rows in enumerate(places.view(topk, tokens)):
        term = values[rows] * (dense(probs)[:, k, None].to(values.dtype) if probs.numel() else 1)
        total += term.masked_fill(rows[:, None] == _DROPPED, 0)
    if x.element_size() == 1 and not probs.numel():
        total /= topk
    return _stored(total, dtype, x)


def moe_unpermute_bwd(dy, x, dtype, places, probs):
    weights = dense(probs) if probs.numel() else torch.ones(len(places), 1)
    incoming, values = _values(dy, dtype), _values(x, dtype)
    dx, dprobs = torch.full_like(values, torch.nan), torch.zeros_like(weights)
    for k, rows in enumerate(places.view(-1, len(weights))):
        kept = rows != _DROPPED
        dx[rows[kept]] = (incoming * weights[:, k, None].to(incoming.dtype))[kept]
        dprobs[kept, k] = (incoming * values[rows]).float().sum(-1)[kept]
    return _stored(dx, dtype, dy), dprobs


KERNELS = {
    kernel.__name__: kernel for kernel in (moe_permute_fwd, moe_unpermute_fwd, moe_unpermute_bwd)
} | {"moe_permute_bwd": moe_unpermute_fwd}

"""FlashAttention 2's functions, and TE's kernels that rearrange their operands.

The importer hands this to TE alone, so other packages do not take flash-attn for installed.
"""

from itertools import pairwise

import torch

from simulated_gpu import devices
from simulated_gpu.cublas import require

VERSION = "2.7.3"
"""Every release of TE takes this one, also on Blackwell."""


def _scores(q, k, scale, causal, window, softcap, slopes):
    """The masked scores and their slope. Masks start at the bottom right."""
    scores = torch.einsum("bqghd,bkgd->bghqk", q, k) * scale
    slope = scale
    if softcap:
        capped = (scores / softcap).tanh()
        scores, slope = softcap * capped, scale * (1 - capped**2)
    queries, keys = scores.shape[-2:]
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    if slopes is not None:
        scores = scores - slopes.view(-1, *q.shape[2:4], 1, 1) * ahead.abs()
    left, right = window[0], 0 if causal else window[1]
    visible = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    return scores.where(visible, -torch.inf), slope


def _softmax(q, k, seed, dropout, *settings, lse=None):
    """The weights, dropout's factors and the scores' slope."""
    scores, slope = _scores(q, k, *settings)
    weights = scores.softmax(-1).nan_to_num()
    if lse is not None:
        weights = (scores - lse.reshape(*scores.shape[:-1], 1)).exp()
    if not dropout:
        return weights, 1, slope
    kept = torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(seed))) >= dropout
    return weights, kept / (1 - dropout), slope


def _by_group(x, k):
    return x.float().unflatten(2, (k.shape[2], -1))


@devices.kernel
def _forward(q, k, v, dropout, *settings):
    require(q.dtype == k.dtype == v.dtype != torch.float32, "FlashAttention takes FP16 or BF16")
    require(q.shape[-1] == v.shape[-1] <= 256, "FlashAttention takes one head size, up to 256")
    seed = torch.randint(2**62, (1,)) if dropout else None
    weights, factors, _ = _softmax(_by_group(q, k), k.float(), seed, dropout, *settings)
    y = torch.einsum("bghqk,bkgd->bqghd", (weights * factors).to(q.dtype).float(), v.float())
    return y.flatten(2, 3).to(q.dtype).contiguous(), seed


@devices.kernel
def _backward(dy, q, k, v, y, seed, *settings, lse=None):
    dtype = q.dtype
    (dy, q, y), k, v = (_by_group(t, k) for t in (dy, q, y)), k.float(), v.float()
    weights, factors, slope = _softmax(q, k, seed, *settings, lse=lse)
    mean = torch.einsum("bqghd,bqghd->bghq", y, dy)[..., None]
    ds = weights * (torch.einsum("bqghd,bkgd->bghqk", dy, v) * factors - mean) * slope
    ds, rounded = (t.to(dtype).float() for t in (ds, weights * factors))
    dq = torch.einsum("bghqk,bkgd->bqghd", ds, k).flatten(2, 3)
    dk = torch.einsum("bghqk,bqghd->bkgd", ds, q)
    dv = torch.einsum("bghqk,bqghd->bkgd", rounded, dy)
    return [t.to(dtype).contiguous() for t in (dq, dk, dv)]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, *settings):
        y, ctx.seed = _forward(q, k, v, *settings)
        ctx.settings = settings
        ctx.save_for_backward(q, k, v, y)
        return y

    @staticmethod
    def backward(ctx, dy):
        gradients = _backward(dy, *ctx.saved_tensors, ctx.seed, *ctx.settings)
        return *gradients, *[None] * len(ctx.settings)


def flash_attn_func(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    alibi_slopes=None, deterministic=False,
):  # fmt: skip
    require(alibi_slopes is None or alibi_slopes.dtype == torch.float32, "slopes must be FP32")
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    return _Attention.apply(q, k, v, dropout_p, scale, causal, window_size, softcap, alibi_slopes)


def flash_attn_varlen_func(q, k, v, cu_q, cu_k, max_q, max_k, *args, block_table=None, **options):
    """What no sequence reaches stays unwritten on a GPU, and is NaN here."""
    require(cu_q.dtype == cu_k.dtype == torch.int32, "cu_seqlens must have dtype int32")
    y = q.new_full(q.shape, torch.nan)
    queries, keys = cu_q.tolist(), cu_k.tolist()
    if block_table is not None:
        require(k.shape[1] % 256 == 0, "Paged KV cache block size must be divisible by 256")
        own = list(zip(block_table, cu_k.diff().tolist(), strict=False))
        k, v = (torch.cat([t[pages].flatten(0, 1)[:n] for pages, n in own]) for t in (k, v))
    for i in range(len(queries) - 1):
        own = slice(queries[i], min(queries[i + 1], queries[i] + int(max_q)))
        seen = slice(keys[i], min(keys[i + 1], keys[i] + int(max_k)))
        y[own] = flash_attn_func(q[None, own], k[None, seen], v[None, seen], *args, **options)[0]
    return y


def _settings(softmax_scale, causal, window_size_left, window_size_right, softcap=0.0, **_):
    return softmax_scale, causal, (window_size_left, window_size_right), softcap, None


@devices.kernel
def _flash_attn_forward(q, k, v, **options):
    """Context parallelism calls these four, for the log-sum-exp of the scores."""
    scores, _ = _scores(_by_group(q, k), k.float(), *_settings(**options))
    y, _ = _forward.__wrapped__(q, k, v, 0.0, *_settings(**options))
    return y, scores.logsumexp(-1).flatten(1, 2), None, torch.zeros(2, dtype=torch.int64)


@devices.kernel
def _flash_attn_backward(dy, q, k, v, y, lse, dq, dk, dv, **options):
    gradients = _backward.__wrapped__(dy, q, k, v, y, None, 0.0, *_settings(**options), lse=lse)
    for buffer, gradient in zip((dq, dk, dv), gradients, strict=True):
        buffer.copy_(gradient)


def _packed(cu_q, cu_k):
    spans = ([(None, slice(*ends)) for ends in pairwise(cu.tolist())] for cu in (cu_q, cu_k))
    return zip(*spans, strict=True)


@devices.kernel
def _flash_attn_varlen_forward(q, k, v, cu_q, cu_k, max_q, max_k, **options):
    y, lse = q.new_full(q.shape, torch.nan), torch.full((q.shape[1], len(q)), torch.nan)
    for own, seen in _packed(cu_q, cu_k):
        part = _flash_attn_forward.__wrapped__(q[own], k[seen], v[seen], **options)
        y[own], lse[None, :, own[1]] = part[:2]
    return y, lse, None, torch.zeros(2, dtype=torch.int64)


@devices.kernel
def _flash_attn_varlen_backward(dy, q, k, v, y, lse, dq, dk, dv, cu_q, cu_k, *_, **options):
    for own, seen in _packed(cu_q, cu_k):
        given = dy[own], q[own], k[seen], v[seen], y[own], lse[None, :, own[1]]
        _flash_attn_backward.__wrapped__(*given, dq[own], dk[seen], dv[seen], **options)


varlen_bwd = None  # cuDNN's backend imports it, for a switch that is off by default.


def fa_prepare_fwd(q):
    """`q` is the first third of each head in a buffer that holds the keys and values too."""
    length, batch, heads, width = q.shape
    strides = (3 * width * heads * batch, 3 * width * heads, 3 * width, 1)
    require(q.stride() == strides, "Wrong stride.")
    shape = (3, batch, length, heads, width)
    return q.as_strided(shape, (width, strides[1], strides[0], *strides[2:])).contiguous()


def fa_prepare_bwd(*gradients):
    require(all(t.is_contiguous() for t in gradients), "the gradients must be contiguous")
    return torch.cat(gradients, -1).transpose(0, 1).contiguous()


KERNELS = {kernel.__name__: kernel for kernel in (fa_prepare_fwd, fa_prepare_bwd)}

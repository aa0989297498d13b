"""cuDNN's attention in 16 bits, and the repacking that unfused attention does for `thd`.

It takes packed sequences, and other layouts only while the unfused backend is switched off.
It has no bias, sink, FP8 or paged keys.
"""

import os
import re
import sys
from types import SimpleNamespace

import torch

from te_stand_in.architecture import CAPABILITY, IS_SM120, RELEASE
from te_stand_in.tensors import dense


def _since(minor, names):
    return names if RELEASE[1] >= minor else ""


_MASKING = f"bias mask {_since(8, 'softmax')} window {_since(12, 'bottom_right')}"
_QUERY = f"{_since(5, 'training')} dtype _ layout bias mask {_since(8, 'softmax')}"
_FORWARD = (
    f"max_q max_kv training scale dropout _ layout {_since(15, '_ _')} {_MASKING} "
    "cu_q cu_kv q k v _ padded_q padded_kv"
)
_BACKWARD = (
    f"max_q max_kv scale dropout _ layout {_since(15, '_ _ _ _ _')} {_MASKING} "
    f"_ cu_q cu_kv q k v y dy _ {'_' * (RELEASE < (2, 15))} saved padded_q padded_kv"
)


def _named(names, args):
    return SimpleNamespace(**dict(zip(names.split(), args, strict=False)))


def _format(layout, of_keys=False):
    return "".join(filter(str.isalpha, layout.name.split("_")[-1 if of_keys else 1])).lower()


def get_fused_attn_backend(*args):
    if RELEASE >= (2, 20):
        (given,) = args
        args = (None, given.qkv_dtype, None, given.qkv_layout, given.bias_type, None)
        args += (given.softmax_type,)
    call = _named(_QUERY, args)
    packed = _format(call.layout) == "thd"
    takes = (
        (CAPABILITY >= (9, 0) if packed else os.getenv("NVTE_UNFUSED_ATTN") == "0")
        and call.dtype.name in ("kFloat16", "kBFloat16")
        and "Paged" not in call.layout.name
        and call.bias.name == "NVTE_NO_BIAS"
        and (RELEASE < (2, 8) or call.softmax.name == "NVTE_VANILLA_SOFTMAX")
    )
    backends = sys.modules["transformer_engine_torch"].NVTE_Fused_Attn_Backend
    backend = backends.NVTE_F16_arbitrary_seqlen if takes else backends.NVTE_No_Backend
    return (backend, "" if takes else "not in the stand-in") if RELEASE >= (2, 20) else backend


def _sequences(call, bounds, padded, longest, of_keys=False):
    """An index for each sequence. Tokens past the stated maximum are never reached."""
    layout = _format(call.layout, of_keys)
    for i, length in enumerate(bounds.diff().tolist()):
        length = min(length, longest) if "PADDING" in call.mask.name else longest
        if layout == "thd":
            yield slice(int(padded[i]), int(padded[i]) + length)
        else:
            yield (slice(length), i) if layout == "sbhd" else (i, slice(length))


def _visible(call, queries, keys):
    left, right = call.window
    bottom_right = getattr(call, "bottom_right", False) or "BOTTOM_RIGHT" in call.mask.name
    diagonal = (keys - queries) * bottom_right
    right = 0 if "CAUSAL" in call.mask.name else right
    visible = torch.ones(queries, keys, dtype=torch.bool)
    visible = visible if right < 0 else visible.tril(diagonal + right)
    return visible if left < 0 else visible.triu(diagonal - left)


def _statistics(call):
    """Room for the log-sum-exp of each query's scores, and a view of it for each sequence."""
    heads, own = call.q.shape[-2], _sequences(call, call.cu_q, call.padded_q, call.max_q)
    if _format(call.layout) == "thd" and not (IS_SM120 and RELEASE >= (2, 14)):
        return (len(call.q), heads, 1), [(tokens, slice(None), 0) for tokens in own]
    lengths = [len(call.q[tokens]) for tokens in own]
    places = [(i, torch.arange(heads), torch.arange(n)[:, None], 0) for i, n in enumerate(lengths)]
    return (len(lengths), heads, call.max_q, 1), places


def _softmaxes(call, seed):
    """For each sequence: its indices, its operands by group, its scores and dropout's factors."""
    generator = torch.Generator().manual_seed(seed)
    for own, seen in zip(
        _sequences(call, call.cu_q, call.padded_q, call.max_q),
        _sequences(call, call.cu_kv, call.padded_kv, call.max_kv, of_keys=True),
        strict=True,
    ):
        k, v = call.k[seen].float(), call.v[seen].float()
        q = call.q[own].float().unflatten(1, (k.shape[1], -1))
        scores = torch.einsum("qghd,kgd->ghqk", q, k) * call.scale
        scores = scores.where(_visible(call, len(q), len(k)), -torch.inf)
        kept = torch.rand(scores.shape, generator=generator) >= call.dropout
        yield own, seen, q, k, v, scores, kept / (1 - call.dropout)


def fused_attn_fwd(*args):
    call = _named(_FORWARD, args)
    y = call.q.new_zeros(*call.q.shape[:-1], call.v.shape[-1])
    state = torch.randint(2**62, (2,))
    shape, places = _statistics(call)
    lse, softmaxes = torch.zeros(shape), _softmaxes(call, int(state[0]))
    for place, (own, _, _, _, v, scores, factors) in zip(places, softmaxes, strict=True):
        lse[place] = scores.logsumexp(-1).flatten(0, 1).T
        rounded = (scores.softmax(-1).nan_to_num() * factors).to(y.dtype).float()
        y[own] = torch.einsum("ghqk,kgd->qghd", rounded, v).flatten(1, 2)
    return [y, lse, state]


def _gradients(call):
    """They share a buffer as their operands do, which context parallelism relies on."""
    gradients = [t.new_zeros(t.shape) for t in (call.q, call.k, call.v)]
    if shared := re.search(r"([23])(H?)D", call.layout.name):
        count, axis = int(shared[1]), -3 if shared[2] else -2
        gradients[-count:] = torch.stack(gradients[-count:], axis).unbind(axis)
    return gradients


def fused_attn_bwd(*args):
    """As in FlashAttention, the softmax comes from the given log-sum-exp and the rounded output."""
    call = _named(_BACKWARD, args)
    dq, dk, dv = _gradients(call)
    (shape, places), (lse, state, *_) = _statistics(call), call.saved
    lse, softmaxes = dense(lse).view(shape), _softmaxes(call, int(state[0]))
    for place, (own, seen, q, k, v, scores, factors) in zip(places, softmaxes, strict=True):
        shift = lse[place].T.reshape(*scores.shape[:-1], 1)
        weights = (scores - shift).exp().where(scores > -torch.inf, 0)
        y, dy = (dense(t)[own].float().unflatten(1, q.shape[1:3]) for t in (call.y, call.dy))
        mean = torch.einsum("qghd,qghd->ghq", y, dy)[..., None]
        ds = weights * (torch.einsum("qghd,kgd->ghqk", dy, v) * factors - mean) * call.scale
        ds, rounded = (t.to(dq.dtype).float() for t in (ds, weights * factors))
        dq[own] = torch.einsum("ghqk,kgd->qghd", ds, k).flatten(1, 2)
        dk[seen] = torch.einsum("ghqk,qghd->kgd", ds, q)
        dv[seen] = torch.einsum("ghqk,qghd->kgd", rounded, dy)
    return [dq, dk, dv, None, *[None] * (RELEASE >= (2, 8))]


def _is_token(bounds, longest):
    return torch.arange(longest) < bounds.diff()[:, None]


def convert_thd_to_bshd(x, bounds, batch, longest):
    padded = x.new_zeros(batch, longest, *x.shape[1:])
    padded[_is_token(bounds[: batch + 1], longest)] = x[: bounds[batch]]
    return padded


def convert_bshd_to_thd(x, bounds, tokens):
    packed = x.new_zeros(int(tokens), *x.shape[2:])
    packed[: bounds[len(x)]] = x[_is_token(bounds[: len(x) + 1], x.shape[1])]
    return packed


KERNELS = {
    kernel.__name__: kernel
    for kernel in (
        *(get_fused_attn_backend, fused_attn_fwd, fused_attn_bwd),
        *(convert_thd_to_bshd, convert_bshd_to_thd),
    )
}

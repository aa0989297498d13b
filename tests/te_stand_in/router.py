"""The kernels of the fused router and of its auxiliary loss."""

import enum

import torch

from te_stand_in.architecture import RELEASE
from te_stand_in.tensors import dense, overwrite

ENUMS = (
    enum.IntEnum("NVTERoutingMapFormat", {"BYTEMAP": 0, "BITMAP_U8": 1}),
    enum.IntEnum("NVTEQBHistogramMode", {"TWO_KERNEL": 0, "FUSED_ATOMIC": 1}),
)
_EPSILON = 1e-20
_IN_FP32 = RELEASE >= (2, 13)  # Before, every step is rounded to the type of the logits.
_FUNCTIONS = ("softmax", "sigmoid", *["sqrtsoftplus"] * _IN_FP32)


def _loaded(x):
    if RELEASE >= (2, 17) and not x.is_contiguous():
        raise RuntimeError("logits must be contiguous")
    if not x.numel():
        raise RuntimeError("num_tokens and num_experts must be greater than 0")
    return dense(x).float() if _IN_FP32 else dense(x)


def _softmax(x):
    powers = (x.float() - x.float().amax(-1, keepdim=True)).exp().to(x.dtype)
    return powers / powers.sum(-1, keepdim=True)


def _softmax_backward(dy, y):
    return y * (dy - (dy * y).sum(-1, keepdim=True))


def _activated(x, function):
    if function not in _FUNCTIONS:
        raise RuntimeError(f"score_function must be one of {_FUNCTIONS} for router fusion")
    if function == "sqrtsoftplus":
        return torch.where(x > 20, x, x.exp().log1p()).sqrt()
    return _softmax(x) if function == "softmax" else (1 / (1 + (-x.float()).exp())).to(x.dtype)


def _activated_backward(dy, x, function):
    y = _activated(x, function)
    if function == "sqrtsoftplus":
        return dy * x.sigmoid() / (2 * y + _EPSILON)
    return _softmax_backward(dy, y) if function == "softmax" else dy * y * (1 - y)


def _normalized(x):
    return x / (x.sum(-1, keepdim=True) + _EPSILON)


def _normalized_backward(dy, x):
    total = x.sum(-1, keepdim=True) + _EPSILON
    return dy / total - (dy * x).sum(-1, keepdim=True) / total**2


def _largest(x, count):
    best = x.argsort(dim=-1, descending=True, stable=True)[..., :count]
    return torch.zeros_like(x, dtype=torch.bool).scatter(-1, best, True)


def _in_best_groups(scores, topk, groups, group_topk):
    grouped = scores.unflatten(-1, (groups, -1))
    merits = grouped.where(_largest(grouped, topk // group_topk), 0).sum(-1)
    return grouped.where(_largest(merits, group_topk)[..., None], -torch.inf).flatten(-2)


def _only_byte_maps(*options):
    if any(torch.is_tensor(option) or option for option in options):
        raise NotImplementedError("the stand-in has no other routing map than one of bytes")


def topk_forward(logits, topk, pre_softmax, groups, group_topk, factor, function, bias, *formats):
    _only_byte_maps(*formats)
    if bias is not None and function == "softmax":
        raise RuntimeError("score_function must be sigmoid when expert_bias is not None")
    if bias is not None and _IN_FP32 and bias.dtype != torch.float32:
        raise RuntimeError("expert_bias must be a float32 tensor")
    x = _loaded(logits)
    softmax_last = function == "softmax" and not pre_softmax
    scores = x if softmax_last else _activated(x, function)
    ranked = scores if bias is None else (scores + bias).to(x.dtype)
    if bias is not None:
        scores = (ranked - bias).to(x.dtype)
    if (group_topk or 0) > 0:
        ranked = _in_best_groups(ranked, topk, groups, group_topk)
    chosen = _largest(ranked, topk)
    probs = _softmax(x.where(chosen, -torch.inf)) if softmax_last else scores.where(chosen, 0)
    if function != "softmax" and topk > 1:
        probs = _normalized(probs)
    return (probs * (1 if factor is None else factor)).to(logits.dtype), chosen, x.clone()


def _topk_gradient(chosen, x, dprobs, topk, pre_softmax, factor, function, *formats):
    _only_byte_maps(*formats)
    dy = (_loaded(dprobs) * (1 if factor is None else factor)).where(chosen, 0)
    if function == "softmax" and not pre_softmax:
        x = x.where(chosen, -torch.inf)
    if function != "softmax" and topk > 1:
        dy = _normalized_backward(dy, _activated(x, function).where(chosen, 0)).where(chosen, 0)
    return _activated_backward(dy, x, function).to(dprobs.dtype)


def topk_backward(*args):
    chosen, x, dprobs, *rest = args if RELEASE >= (2, 17) else args[2:]
    out = rest.pop(0) if _IN_FP32 else None
    return overwrite(out, _topk_gradient(chosen, x, dprobs, *rest))


def _is_normalized(function, topk):
    return function != "softmax" and (topk > 1 or RELEASE >= (2, 14))


def scores_forward(logits, topk, score_function, routing_map_format=0):
    _only_byte_maps(routing_map_format)
    x = _loaded(logits)
    scores = _activated(x, score_function)
    if _is_normalized(score_function, topk):
        scores = _normalized(scores)
    return scores, _largest(scores, topk), x.clone()


def scores_backward(intermediate_output, grad_scores, topk, score_function, grad_logits=None, **_):
    x, dy = intermediate_output, _loaded(grad_scores)
    if _is_normalized(score_function, topk):
        dy = _normalized_backward(dy, _activated(x, score_function))
    return overwrite(grad_logits, _activated_backward(dy, x, score_function))


def loss_forward(probs, tokens_per_expert, total_num_tokens, num_experts, topk, coeff, **_):
    weight = torch.tensor([num_experts * coeff / topk / int(total_num_tokens) ** 2])
    total = (dense(probs).float().sum(0) * dense(tokens_per_expert).float()).sum()
    return (total * weight[0]).to(probs.dtype), weight


def loss_backward(Const_buf, tokens_per_expert, num_rows, num_cols, grad_aux_loss):
    row = Const_buf[0] * dense(tokens_per_expert).float() * grad_aux_loss.float()
    return row.to(grad_aux_loss.dtype).expand(num_rows, num_cols).contiguous()


KERNELS = {
    "fused_topk_with_score_function_fwd": topk_forward,
    "fused_topk_with_score_function_bwd": topk_backward,
    "fused_score_for_moe_aux_loss_fwd": scores_forward,
    "fused_score_for_moe_aux_loss_bwd": scores_backward,
    "fused_moe_aux_loss_fwd": loss_forward,
    "fused_moe_aux_loss_fwd_graph_safe": loss_forward,
    "fused_moe_aux_loss_bwd": loss_backward,
}

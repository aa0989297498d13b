"""Rotary position embeddings, in FP32."""

from functools import partial

import torch

from simulated_gpu.cublas import require
from te_stand_in.architecture import RELEASE


def _quarter_turn(x, interleaved):
    if interleaved:
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def _rotate(x, angles, interleaved, backward):
    width = angles.shape[-1]
    require(x.shape[-1] >= width, "expected the last dim of the input to cover the freqs tensor")
    head = x[..., :width].float()
    if backward:
        turned = -_quarter_turn(head * angles.sin(), interleaved)
    else:
        turned = _quarter_turn(head, interleaved) * angles.sin()
    return torch.cat([(head * angles.cos() + turned).to(x.dtype), x[..., width:]], -1).contiguous()


def _position(index, length, ranks, rank):
    """Under context parallelism a rank holds one chunk from each end of a sequence."""
    if ranks == 1:
        return index
    half = length // 2
    return index + torch.where(index < half, rank * half, (2 * ranks - rank - 2) * half)


def _rope(backward, x, freqs, starts, layout, interleaved, bounds, ranks, rank):
    require(freqs.dim() == 4 and freqs.shape[1:3] == (1, 1), "expected freqs of shape [s, 1, 1, d]")
    require(freqs.dtype == torch.float32, "Dtype of the freqs tensor must be float")
    layout = getattr(layout, "name", layout)
    require(x.dim() == (3 if layout == "NVTE_THD" else 4), "the input has the wrong rank")
    if layout == "NVTE_THD":
        bounds, token = bounds.long() // ranks, torch.arange(len(x))
        sequence = torch.bucketize(token, bounds[1:-1], right=True)
        index, length = token - bounds[sequence], bounds.diff()[sequence]
    else:
        index, sequence = torch.arange(x.shape[0])[:, None], torch.arange(x.shape[1])[None]
        if layout == "NVTE_BSHD":
            index, sequence = sequence, index
        length = index.numel()
        require(length * ranks <= len(freqs), "expected freqs to be at least as long as the input")
    position = _position(index, length, ranks, rank) + (0 if starts is None else starts[sequence])
    return _rotate(x, freqs[:, 0][position], interleaved, backward)


def _backward_without_starts(dy, freqs, *rest):
    return _rope(True, dy, freqs, None, *rest)


def _early_sbhd(backward, x, freqs, batch_first_in_memory):
    y = _rope(backward, x, freqs, None, "NVTE_SBHD", False, None, 1, 0)
    return y.transpose(0, 1).contiguous().transpose(0, 1) if batch_first_in_memory else y


def _early_thd(backward, x, bounds, freqs, ranks, rank):
    return _rope(backward, x, freqs, None, "NVTE_THD", False, bounds, ranks, rank)


def fused_qkv_rope_forward(qkv, q_freqs, k_freqs, starts, widths, layout, interleaved, *ranks):
    q, k, v = qkv.split(list(widths), -1)
    q = q.reshape(*q.shape[:2], -1, widths[2])
    options = (starts, layout, interleaved, None, *ranks)
    return _rope(False, q, q_freqs, *options), _rope(False, k, k_freqs, *options), v.contiguous()


def fused_qkv_rope_backward(dq, dk, dv, q_freqs, k_freqs, widths, layout, interleaved, *ranks):
    options = (None, layout, interleaved, None, *ranks)
    dq, dk = _rope(True, dq, q_freqs, *options), _rope(True, dk, k_freqs, *options)
    return torch.cat([dq.reshape(*dk.shape[:3], widths[0]), dk, dv], -1)


if RELEASE < (2, 3):
    KERNELS = {
        f"fused_rope_{layout}{direction}": partial(kernel, direction == "backward")
        for layout, kernel in (("", _early_sbhd), ("thd_", _early_thd))
        for direction in ("forward", "backward")
    }
else:
    KERNELS = {
        "fused_rope_forward": partial(_rope, False),
        "fused_rope_backward": (
            partial(_rope, True) if RELEASE >= (2, 10) else _backward_without_starts
        ),
        "fused_qkv_rope_forward": fused_qkv_rope_forward,
        "fused_qkv_rope_backward": fused_qkv_rope_backward,
    }

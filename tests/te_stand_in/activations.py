"""Activations, their gradients, and the kernels that fuse a bias gradient with those."""

from functools import partial

import torch
import torch.nn.functional as F

from te_stand_in import casts
from te_stand_in.architecture import IS_SM120, RELEASE, SM120_SHARED_MEMORY, refuse_launch

PLAIN = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "qgelu": lambda x: F.silu(1.702 * x) / 1.702,
    "relu": torch.relu,
    "srelu": lambda x: torch.relu(x) ** 2,
    "silu": F.silu,
}
GATED = {
    "geglu": PLAIN["gelu"],
    "glu": torch.sigmoid,
    "qgeglu": PLAIN["qgelu"],
    "reglu": PLAIN["relu"],
    "sreglu": PLAIN["srelu"],
    "swiglu": PLAIN["silu"],
}


def activate(name, x):
    if name in PLAIN:
        return PLAIN[name](x)
    first, second = x.chunk(2, dim=-1)
    return GATED[name](first) * second


def _clamped(limit, alpha, offset, x):
    first, second = x.chunk(2, dim=-1)
    first = first.clamp(max=limit)
    return first * torch.sigmoid(alpha * first) * (second.clamp(-limit, limit) + offset)


def derivative(function, dy, x):
    # TE's offloading and recomputation hooks must not see what a kernel keeps.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda t: t):
        x = x.detach().float().requires_grad_()
        y = function(x)
        return torch.autograd.grad(y, x, dy.float().reshape(y.shape))[0]


def _gradient(name, dy, x):
    return derivative(partial(activate, name), dy, x)


def _launch_gated(name, x, quantizer, inputs):
    """From 2.10 on, Blackwell's gated kernel stages 8192 elements of each input and output."""
    if name in GATED and IS_SM120 and RELEASE >= (2, 10) and x.shape[-1] % 64 == 0:
        output_size = x.itemsize if quantizer is None else 1
        if 8192 * (inputs * x.itemsize + 2 * output_size) + 128 > SM120_SHARED_MEMORY:
            refuse_launch("cast_gated_tma")


def _forward(name, x, quantizer):
    _launch_gated(name, x, quantizer, inputs=2)
    return casts.emit(activate(name, x.float()), quantizer, x.dtype)


def _backward(name, dy, x, quantizer):
    _launch_gated(name, x, quantizer, inputs=3)
    return casts.emit(_gradient(name, dy, x), quantizer, x.dtype)


def _backward_with_bias(name, dy, x, quantizer):
    dx = _gradient(name, dy, x)
    return [casts.column_sums(dx, x.dtype), casts.emit(dx, quantizer, x.dtype)]


def clamped_swiglu(x, quantizer, limit=7.0, alpha=1.702, glu_linear_offset=1.0):
    _launch_gated("swiglu", x, quantizer, inputs=2)
    return casts.emit(_clamped(limit, alpha, glu_linear_offset, x.float()), quantizer, x.dtype)


def clamped_dswiglu(dy, x, quantizer, limit=7.0, alpha=1.702, glu_linear_offset=1.0):
    _launch_gated("swiglu", x, quantizer, inputs=3)
    dx = derivative(partial(_clamped, limit, alpha, glu_linear_offset), dy, x)
    return casts.emit(dx, quantizer, x.dtype)


KERNELS = (
    {"clamped_swiglu": clamped_swiglu, "clamped_dswiglu": clamped_dswiglu}
    | {name: partial(_forward, name) for name in PLAIN | GATED}
    | {f"d{name}": partial(_backward, name) for name in PLAIN | GATED}
    | {f"dbias_d{name}": partial(_backward_with_bias, name) for name in PLAIN}
)

"""Activations, their gradients, and the kernels that fuse a bias gradient with those."""

from functools import partial

import torch
import torch.nn.functional as F

from te_stand_in import casts

PLAIN = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "qgelu": lambda x: F.silu(1.702 * x) / 1.702,
    "relu": torch.relu,
    "srelu": lambda x: torch.relu(x) ** 2,
    "silu": F.silu,
}
GATED = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu", "swiglu": "silu"}


def activate(name, x):
    if name in PLAIN:
        return PLAIN[name](x)
    first, second = x.chunk(2, dim=-1)
    return PLAIN[GATED[name]](first) * second


def _gradient(name, dy, x):
    with torch.enable_grad():
        x = x.detach().float().requires_grad_()
        y = activate(name, x)
        return torch.autograd.grad(y, x, dy.float().reshape(y.shape))[0]


def _forward(name, x, quantizer):
    return casts.emit(activate(name, x.float()), quantizer, x.dtype)


def _backward(name, dy, x, quantizer):
    return casts.emit(_gradient(name, dy, x), quantizer, x.dtype)


def _backward_with_bias(name, dy, x, quantizer):
    dx = _gradient(name, dy, x)
    return [casts.column_sums(dx, x.dtype), casts.emit(dx, quantizer, x.dtype)]


KERNELS = (
    {name: partial(_forward, name) for name in PLAIN | GATED}
    | {f"d{name}": partial(_backward, name) for name in PLAIN | GATED}
    | {f"dbias_d{name}": partial(_backward_with_bias, name) for name in PLAIN}
)

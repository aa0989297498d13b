"""LayerNorm and RMSNorm, with FP32 statistics."""

import torch

from te_stand_in import casts
from te_stand_in.tensors import dense, rows, torch_dtype


def gain(weight, zero_centered):
    return weight.float() + 1 if zero_centered else weight.float()


def inverse_spread(centered, eps):
    return torch.rsqrt((centered * centered).mean(-1, keepdim=True) + eps)


def layernorm_fwd(x, weight, bias, eps, out, quantizer, dtype, sm_margin, zero_centered):
    x = dense(x).float()
    mean = x.mean(-1, keepdim=True)
    rsigma = inverse_spread(x - mean, eps)
    y = torch.addcmul(bias.float(), (x - mean) * rsigma, gain(weight, zero_centered))
    return [casts.emit(y, quantizer, torch_dtype(dtype), out), mean.flatten(), rsigma.flatten()]


def rmsnorm_fwd(x, weight, eps, out, quantizer, dtype, sm_margin, zero_centered):
    x = dense(x).float()
    rsigma = inverse_spread(x, eps)
    y = x * rsigma * gain(weight, zero_centered)
    return [casts.emit(y, quantizer, torch_dtype(dtype), out), None, rsigma.flatten()]


def _backward(dy, centered, rsigma, weight, zero_centered):
    normalized, dy = centered * rsigma[:, None], rows(dy).float()
    upstream = dy * gain(weight, zero_centered)
    along = (upstream * normalized).mean(-1, keepdim=True)
    dx = (upstream - normalized * along) * rsigma[:, None]
    return dx, casts.column_sums(dy * normalized, weight.dtype)


def layernorm_bwd(dy, x, mean, rsigma, weight, sm_margin, zero_centered):
    dx, dweight = _backward(dy, rows(x).float() - mean[:, None], rsigma, weight, zero_centered)
    dx = dx - dx.mean(-1, keepdim=True)
    return [dx.to(x.dtype).view(x.shape), dweight, casts.column_sums(dy, weight.dtype)]


def rmsnorm_bwd(dy, x, rsigma, weight, sm_margin, zero_centered):
    dx, dweight = _backward(dy, rows(x).float(), rsigma, weight, zero_centered)
    return [dx.to(x.dtype).view(x.shape), dweight]


def rmsnorm_bwd_add(dy, x, add, rsigma, weight, sm_margin, zero_centered):
    dx, dweight = _backward(dy, rows(x).float(), rsigma, weight, zero_centered)
    return [(dx + rows(add)).to(x.dtype).view(x.shape), dweight]


KERNELS = {
    kernel.__name__: kernel
    for kernel in (layernorm_fwd, layernorm_bwd, rmsnorm_fwd, rmsnorm_bwd, rmsnorm_bwd_add)
}

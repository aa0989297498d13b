"""A plugin that makes the CPU's `torch._scaled_mm` refuse what CUDA's refuses on Hopper."""

import torch

_scaled_mm = torch._scaled_mm


def _strict(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, **options):
    assert a.dim() == b.dim() == 2
    assert b.shape[0] % 16 == b.shape[1] % 16 == 0, "K and N are multiples of 16"
    assert a.stride(1) == b.stride(0) == 1, "row-major times column-major"
    assert a.stride(0) % 16 == b.stride(1) % 16 == 0, "rows are aligned"
    assert not a.dtype == b.dtype == torch.float8_e5m2
    assert scale_a.dtype == scale_b.dtype == torch.float32
    assert out_dtype is not None, "the default is FP8"
    assert bias is None or bias.dtype == out_dtype != torch.float32
    return _scaled_mm(a, b, scale_a, scale_b, bias, scale_result, out_dtype, **options)


torch._scaled_mm = _strict

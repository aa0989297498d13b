"""Per-tensor FP8 casts and the delayed-scaling update. As on a GPU, none reads a value back."""

import inspect
import math
from functools import cache
from importlib import import_module

import torch

from simulated_gpu.cublas import require
from te_stand_in import block_tensors, blocks, layouts
from te_stand_in.architecture import (
    CAST_SETS_USAGE,
    IS_SM120,
    KEEPS_TRANSPOSE,
    RELEASE,
    refuse_launch,
)
from te_stand_in.tensors import dense, last_axis_first, overwrite, rows, torch_dtype

FLOAT_MAX = torch.finfo(torch.float32).max


def is_delayed(quantizer):
    return type(quantizer).__name__ == "Float8Quantizer"


def is_quantized(x):
    return hasattr(x, "_scale_inv") or blocks.is_blocked(x)


def amax_of(x):
    return x.float().abs().nan_to_num(0, math.inf).max() if x.numel() else torch.zeros(())


def scale_from(amax, top, fallback):
    scale = torch.div(torch.full_like(amax, top), amax).clamp(max=FLOAT_MAX)
    return scale.where((amax > 0) & (amax < math.inf), fallback)


def current_scale(amax, top, power_of_two, epsilon):
    scale = scale_from(amax.clamp(min=epsilon), top, torch.ones(()))
    return torch.exp2(scale.frexp().exponent - 1.0) if power_of_two else scale


def to_codes(scaled, dtype):
    top = torch.finfo(dtype).max
    return scaled.clamp(-top, top).to(dtype).view(torch.uint8)


@cache
def _constructor(internal):
    tensors = import_module("transformer_engine.pytorch.tensor.float8_tensor")
    storage = getattr(tensors, "Float8TensorStorage", None) or tensors.Float8TensorBase
    declaring = storage if internal else tensors.QuantizedTensor
    return storage if internal else tensors.Float8Tensor, inspect.signature(declaring.__new__)


def _has_data(quantizer):
    return quantizer.rowwise_usage or not KEEPS_TRANSPOSE


def _has_transpose(quantizer):
    return quantizer.columnwise_usage and KEEPS_TRANSPOSE


def create_empty_quantized_tensor(quantizer, shape, dtype, device=None, pin_memory=False):
    if blocks.handles(quantizer):
        return block_tensors.empty(quantizer, torch.Size(shape), dtype)
    if type(quantizer).__name__ not in ("Float8Quantizer", "Float8CurrentScalingQuantizer"):
        raise NotImplementedError(f"the stand-in has no {type(quantizer).__name__}")
    cls, signature = _constructor(quantizer.internal)
    by_release = {"shape": tuple(shape), "dtype": dtype, "device": torch.device("cpu")}
    if quantizer.internal:
        by_release = {"fake_dtype": dtype}
    codes = torch.zeros(tuple(shape), dtype=torch.uint8)
    return cls(
        data=codes if _has_data(quantizer) else None,
        data_transpose=last_axis_first(codes) if _has_transpose(quantizer) else None,
        fp8_scale_inv=torch.ones(1),
        fp8_dtype=quantizer.dtype,
        quantizer=quantizer,
        **{name: value for name, value in by_release.items() if name in signature.parameters},
    )


def quantize(x, quantizer, output=None, noop=None):
    # The kernels of block scaling read the flag only from 2.8 on.
    ignores_noop = RELEASE < (2, 8) and type(quantizer).__name__ == "Float8BlockQuantizer"
    skippable = [] if noop is None or ignores_noop else _written_by_cast(output, quantizer)
    before = [buffer.clone() for buffer in skippable]
    output = emit(x.detach(), quantizer, x.dtype, output)
    for buffer, content in zip(skippable, before, strict=True):
        buffer.copy_(content.where(noop.reshape(()) == 1, buffer))
    return output


def _written_by_cast(output, quantizer):
    held = [*getattr(output, "__dict__", {}).values(), is_delayed(quantizer) and quantizer.amax]
    return [buffer.data for buffer in held if type(buffer) is torch.Tensor]


def emit(values, quantizer, dtype, output=None):
    """A kernel's result. Under delayed scaling it goes straight from FP32 to FP8."""
    if quantizer is None:
        return values.to(dtype) if output is None else output.copy_(values)
    if blocks.handles(quantizer):
        return block_tensors.quantize(values.to(dtype), quantizer, output)
    if output is None:
        output = create_empty_quantized_tensor(quantizer, values.shape, dtype)
    _fill(output, values if is_delayed(quantizer) else values.to(dtype), quantizer)
    return output


def _fill(output, values, quantizer):
    fp8, amax = torch_dtype(quantizer.dtype), amax_of(values)
    if is_delayed(quantizer):
        scale = quantizer.scale.reshape(())
        quantizer.amax.data.clamp_(min=amax)
    else:
        blocks.reduce_amax(amax, quantizer)
        options = quantizer.force_pow_2_scales, quantizer.amax_epsilon
        scale = current_scale(amax, torch.finfo(fp8).max, *options)
        if RELEASE < (
            2,
            16,
        ):  # The quantizer's buffer starts uninitialised, and FusedAdam reads it.
            quantizer.scale.data.fill_(scale)
    codes = to_codes(values.float() * scale, fp8).contiguous()
    if CAST_SETS_USAGE:
        data, transpose = _has_data(quantizer), _has_transpose(quantizer)
        output._transpose_invalid, output._fp8_dtype = not transpose, quantizer.dtype
        output._transpose = output._transpose if transpose else None
    else:
        data = output._data is not None
        transpose = output._transpose is not None and not output._transpose_invalid
    require(data or not codes.numel(), "Quantizing in only the columnwise direction not supported")
    output._data = overwrite(output._data, codes if data else None)
    if transpose:
        output._transpose = layouts.fp8_transpose(codes, quantizer.dtype, output._transpose)
    output._scale_inv.data.fill_(1 / scale)


def stored_values(x, columnwise):
    """One of the two stored copies, in the tensor's own orientation and still scaled."""
    if (x._transpose is None or x._transpose_invalid) if columnwise else x._data is None:
        raise RuntimeError(f"Input is missing {'column' if columnwise else 'row'}-wise usage")
    codes = dense(x._transpose).movedim(0, -1) if columnwise else x._data
    return codes.view(torch_dtype(x._fp8_dtype))


def dequantize(x, dtype):
    if blocks.is_blocked(x):
        return blocks.decode(x).view(x.size()).to(torch_dtype(dtype))
    values = stored_values(x, columnwise=x._data is None).float() * x._scale_inv.reshape(())
    return values.to(torch_dtype(dtype))


def column_sums(x, dtype):
    return rows(x).float().sum(0).to(dtype)


def bgrad_quantize(gradient, quantizer):
    return [column_sums(gradient, gradient.dtype), quantize(gradient, quantizer)]


def split_quantize(x, sizes, quantizers, **options):
    if type(quantizers[0]).__name__ == "NVFP4Quantizer":
        if x.shape[-1] % 128 and (2, 11) <= RELEASE <= (2, 13):
            raise RuntimeError("NVFP4 multi-quantize requires inner dim to be multiple of 128.")
        if x.shape[-1] % 128 == 0 and IS_SM120 and (2, 12) <= RELEASE <= (2, 18):
            refuse_launch("group_row_col_rht_gemm_ntt_w_sfc")
    return [quantize(part, q) for part, q in zip(x.split(list(sizes)), quantizers, strict=True)]


def fused_multi_quantize(parts, outputs, quantizers, dtype):
    return [quantize(part, q) for part, q in zip(parts, quantizers, strict=True)]


def update(history, scale, reduced, algo, top):
    """Each column is one slot. A slot whose newest amax is zero stays as it is."""
    newest = reduced.where(reduced != 0, history[0])
    rolled = torch.cat([history[1:], newest[None]])
    amax = rolled.nan_to_num(0, math.inf).amax(0) if algo == "max" else newest
    rolled[0] = 0
    history.copy_(rolled.where(newest != 0, history))
    scale.copy_(scale_from(amax.where(newest != 0, 0), top, scale))


def fused_amax_and_scale_update_after_reduction(reduced, histories, scales, algo, dtype, margin):
    top = torch.finfo(torch_dtype(dtype)).max * 0.5**margin
    parts = reduced.split([len(scale) for scale in scales])
    for history, scale, amaxes in zip(histories, scales, parts, strict=True):
        update(history.data, scale.data, amaxes, algo, top)


KERNELS = {
    kernel.__name__: kernel
    for kernel in (
        create_empty_quantized_tensor,
        quantize,
        dequantize,
        bgrad_quantize,
        split_quantize,
        fused_multi_quantize,
        fused_amax_and_scale_update_after_reduction,
    )
}

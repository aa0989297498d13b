"""Makes and fills TE's Python objects for the block recipes."""

import inspect
from functools import cache
from importlib import import_module

import torch

from te_stand_in import blocks
from te_stand_in.architecture import CAST_SETS_USAGE
from te_stand_in.tensors import overwrite

_CLASSES = {
    "Float8BlockQuantizer": ("float8_blockwise_tensor", "Float8BlockwiseQTensor"),
    "MXFP8Quantizer": ("mxfp8_tensor", "MXFP8Tensor"),
    "NVFP4Quantizer": ("nvfp4_tensor", "NVFP4Tensor"),
}
_SIDES = ("rowwise", "columnwise")


def empty(quantizer, shape, dtype):
    fields = _fields(blocks.empty_copy, shape, quantizer, _usage(quantizer))
    return _construct(quantizer, shape, dtype, fields)


def quantize(x, quantizer, output=None):
    usage = _usage(quantizer)
    if output is not None and not CAST_SETS_USAGE:
        usage = [getattr(output, f"_{side}_data") is not None for side in _SIDES]
    fields = _fields(blocks.one_copy, x, quantizer, usage)
    if output is None:
        return _construct(quantizer, x.shape, x.dtype, fields)
    for name, value in fields.items():
        if hasattr(output, f"_{name}"):
            setattr(output, f"_{name}", overwrite(getattr(output, f"_{name}"), value))
    if hasattr(output, "_with_gemm_swizzled_scales"):
        output._with_gemm_swizzled_scales = blocks.swizzles(quantizer)
    if CAST_SETS_USAGE and type(quantizer).__name__ == "MXFP8Quantizer":
        output._fp8_dtype = quantizer.dtype
    return output


def _usage(quantizer):
    return quantizer.rowwise_usage, quantizer.columnwise_usage


def _fields(make_copy, source, quantizer, usage):
    fields = {}
    for side, wanted in zip(_SIDES, usage, strict=True):
        copy = make_copy(source, quantizer, side == "columnwise") if wanted else (None,) * 3
        fields.update(zip((f"{side}_data", f"{side}_scale_inv", f"amax_{side}"), copy, strict=True))
    return fields


@cache
def _constructor(kind, internal):
    """The class, and the arguments that this release's takes."""
    file, name = _CLASSES[kind]
    module = import_module(f"transformer_engine.pytorch.tensor.{file}")
    storage = getattr(module, f"{name}Storage", None) or getattr(module, f"{name}Base")
    accepted = set(inspect.signature(storage.__new__).parameters)
    if internal:
        return storage, accepted
    accepted |= set(inspect.signature(module.QuantizedTensor.__new__).parameters)
    return getattr(module, name), accepted - {"fake_dtype"}


def _construct(quantizer, shape, dtype, fields):
    cls, accepted = _constructor(type(quantizer).__name__, quantizer.internal)
    formats = import_module("transformer_engine_torch").Float8BlockScaleTensorFormat
    layout = "COMPACT" if blocks.is_compact(quantizer) else "GEMM_READY"
    offered = fields | {
        "shape": shape,
        "dtype": dtype,
        "fake_dtype": dtype,
        "device": torch.device("cpu"),
        "fp8_dtype": quantizer.dtype,
        "fp4_dtype": quantizer.dtype,
        "scale_dtype": getattr(quantizer, "scale_dtype", None),
        "quantizer": quantizer,
        "is_2D_scaled": getattr(quantizer, "block_scaling_dim", 1) == 2,
        "data_format": getattr(formats, layout, None),
        "with_gemm_swizzled_scales": blocks.swizzles(quantizer),
    }
    return cls(**{name: value for name, value in offered.items() if name in accepted})

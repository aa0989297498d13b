"""Block scaling, MXFP8 and NVFP4, in the memory layouts of TE's tensors."""

import inspect
from importlib import import_module

import torch
import torch.nn.functional as F

from simulated_gpu.cublas import swizzled_offsets
from te_stand_in.architecture import IS_SM120, RELEASE, refuse_launch
from te_stand_in.tensors import rows

FLOAT_MAX = torch.finfo(torch.float32).max
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

# For each quantizer: its file, its tensor and the width of its blocks.
_KINDS = {
    "Float8BlockQuantizer": ("float8_blockwise_tensor", "Float8BlockwiseQTensor", 128),
    "MXFP8Quantizer": ("mxfp8_tensor", "MXFP8Tensor", 32),
    "NVFP4Quantizer": ("nvfp4_tensor", "NVFP4Tensor", 16),
}


def handles(quantizer):
    return type(quantizer).__name__ in _KINDS


def is_blocked(x):
    return hasattr(x, "_rowwise_scale_inv")


def block_maxima(x, height, width):
    padded = F.pad(x.abs(), (0, -x.shape[1] % width, 0, -x.shape[0] % height))
    return padded.unfold(0, height, height).unfold(1, width, width).amax((2, 3))


def _spread(scales, height, width, shape):
    tiles = scales[:, None, :, None].expand(-1, height, -1, width)
    return tiles.reshape(len(scales) * height, scales.shape[1] * width)[: shape[0], : shape[1]]


def _e4m3(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def _from_e4m3(codes):
    return codes.view(torch.float8_e4m3fn).float()


def block_scale(maxima):
    scale = torch.div(torch.tensor(448.0), maxima).clamp(max=FLOAT_MAX)
    return torch.exp2(scale.frexp().exponent - 1.0).where(maxima > 0, 1)


def _block_scaling(x, quantizer, columnwise):
    height = 128 if quantizer.block_scaling_dim == 2 else 1
    scale = block_scale(block_maxima(x, height, 128))
    codes = _e4m3(x * _spread(scale, height, 128, x.shape))
    return codes, 1 / (scale if height > 1 else scale.T), None


def e8m0_exponent(maxima):
    mantissa, exponent = (maxima * (1 / 448)).frexp()
    return ((exponent + 127 - (mantissa == 0.5).int()) * (mantissa > 0)).clamp(0, 254)


def from_e8m0(codes):
    return codes.view(torch.float8_e8m0fnu).float()


def _mxfp8(x, quantizer, columnwise):
    exponents = e8m0_exponent(block_maxima(x, 1, 32)).to(torch.uint8)
    divisors = from_e8m0(exponents)
    if RELEASE < (2, 13):
        divisors = divisors.where(exponents > 0, 1)
    codes = _e4m3(x / _spread(divisors, 1, 32, x.shape))
    return (codes.T, exponents.T, None) if columnwise else (codes, exponents, None)


def fp4_codes(scaled, stochastic):
    magnitude = scaled.abs().clamp(max=6).contiguous()
    lower = torch.bucketize(magnitude, FP4[1:7], right=True)
    position = (magnitude - FP4[lower]) / (FP4[lower + 1] - FP4[lower])
    nearest = (position > 0.5) | ((position == 0.5) & (lower % 2 == 1))
    return (
        lower + (torch.rand(scaled.shape) < position if stochastic else nearest) + 8 * (scaled < 0)
    )


def transform(x, quantizer):
    """With TE's own matrix."""
    return (x.reshape(-1, 16) @ quantizer.rht_matrix.float()).view(x.shape).bfloat16().float()


def _nvfp4(x, quantizer, columnwise):
    if columnwise and quantizer.with_rht:
        if IS_SM120 and RELEASE <= (2, 15) and x.shape[0] % 128 == x.shape[1] % 64 == 0:
            refuse_launch("rht_gemm_ntt_w_sfc")
        x = transform(x, quantizer)
    height, amax = 16 if quantizer.with_2d_quantization else 1, x.abs().max().reshape(1)
    overall = torch.div(torch.tensor(2688.0), amax).clamp(max=FLOAT_MAX).where(amax > 0, 1)
    scales = _e4m3(block_maxima(x, height, 16) * (overall * (1 / 6))).repeat_interleave(height, 0)
    factors = (1 / (_from_e4m3(scales) * (1 / overall))).clamp(max=FLOAT_MAX)
    codes = fp4_codes(x * _spread(factors, 1, 16, x.shape), quantizer.stochastic_rounding)
    if IS_SM120 and ((2, 18) if quantizer.stochastic_rounding else (2, 8)) >= RELEASE:
        codes = codes * 0  # The conversion instruction is missing, and the kernel only prints that.
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8), scales, amax


def _scale_shape(quantizer, shape, columnwise):
    if hasattr(quantizer, "get_scale_shape"):
        return quantizer.get_scale_shape(shape, columnwise)
    # Older releases know MXFP8's padding only in their compiled part.
    height, length = (-(-size // 128) for size in (shape[:-1].numel(), shape[-1]))
    return (4 * height, 128 * length) if columnwise else (128 * height, 4 * length)


def one_copy(x, quantizer, columnwise):
    """Codes, padded scales and amax."""
    width = _KINDS[type(quantizer).__name__][2]
    matrix = (rows(x).T if columnwise else rows(x)).float()
    if width < 128 and (matrix.shape[0] % width or matrix.shape[1] % width):
        raise RuntimeError(f"this recipe needs dimensions that are multiples of {width}")
    if not matrix.numel():
        matrix = torch.zeros(max(len(matrix), 128), max(matrix.shape[1], 128))
    cast = {128: _block_scaling, 32: _mxfp8, 16: _nvfp4}[width]
    codes, scales, amax = cast(matrix, quantizer, columnwise)
    transposed = {128: [x.shape[-1], *x.shape[:-1]], 16: list(rows(x).T.shape)}
    shape = transposed[width] if columnwise and width != 32 else list(x.shape)
    shape[-1] //= 2 if width == 16 else 1
    height, length = _scale_shape(quantizer, x.shape, columnwise)
    scales = F.pad(scales, (0, length - scales.shape[1], 0, height - scales.shape[0]))
    codes = codes.contiguous().view(shape) if x.numel() else torch.zeros(shape, dtype=torch.uint8)
    if swizzles(quantizer):
        scales = swizzle(scales.T if columnwise and width == 32 else scales).view(height, length)
    return codes, scales.contiguous(), amax


def swizzles(quantizer):
    since = {"MXFP8Quantizer": (2, 12), "NVFP4Quantizer": (2, 17)}.get(type(quantizer).__name__)
    return since is not None and since <= RELEASE and quantizer.optimize_for_gemm


def swizzle(scales):
    flat = scales.new_empty(scales.numel())
    flat[swizzled_offsets(*scales.shape)] = scales
    return flat


def quantize(x, quantizer, output=None):
    fields = {}
    for name, wanted in (
        ("rowwise", quantizer.rowwise_usage),
        ("columnwise", quantizer.columnwise_usage),
    ):
        copy = one_copy(x, quantizer, name == "columnwise") if wanted else (None,) * 3
        fields |= dict(
            zip((f"{name}_data", f"{name}_scale_inv", f"amax_{name}"), copy, strict=True)
        )
    fields["with_gemm_swizzled_scales"] = swizzles(quantizer)
    if output is None:
        return _construct(quantizer, x, fields)
    for name, value in fields.items():
        if hasattr(output, f"_{name}"):
            setattr(output, f"_{name}", value)
    return output


def _construct(quantizer, x, fields):
    file, name, _ = _KINDS[type(quantizer).__name__]
    module = import_module(f"transformer_engine.pytorch.tensor.{file}")
    storage = getattr(module, f"{name}Storage", None) or getattr(module, f"{name}Base")
    formats = getattr(
        import_module("transformer_engine_torch"), "Float8BlockScaleTensorFormat", None
    )
    offered = fields | {
        "fp8_dtype": quantizer.dtype,
        "fp4_dtype": quantizer.dtype,
        "scale_dtype": getattr(quantizer, "scale_dtype", None),
        "quantizer": quantizer,
        "is_2D_scaled": getattr(quantizer, "block_scaling_dim", 1) == 2,
        "data_format": getattr(formats, "GEMM_READY", None),
        "fake_dtype": x.dtype,
    }
    accepted = inspect.signature(storage.__new__).parameters
    options = {key: value for key, value in offered.items() if key in accepted}
    if quantizer.internal:
        return storage(**options)
    options.pop("fake_dtype", None)
    if "device" in inspect.signature(module.QuantizedTensor.__new__).parameters:
        options["device"] = x.device
    return getattr(module, name)(shape=x.shape, dtype=x.dtype, **options)


def decode(x):
    """TE's own dequantize kernel, which does not read scales quite as cuBLAS does."""
    if getattr(x, "_with_gemm_swizzled_scales", False) and RELEASE < (2, 16):
        raise RuntimeError("Input must have scales in compact format.")
    return dequantize(x, False, _e8m0_by_shifting if RELEASE < (2, 19) else None)


def _e8m0_by_shifting(codes):
    return (codes.int() << 23).view(torch.float32)


def dequantize(x, columnwise, read_e8m0=None):
    """One stored copy as an FP32 matrix, with its blocks along the last axis."""
    side = "columnwise" if columnwise else "rowwise"
    codes, scales = getattr(x, f"_{side}_data"), getattr(x, f"_{side}_scale_inv")
    if codes is None:
        raise RuntimeError(f"the {side} copy is missing")
    if hasattr(x, "_is_2D_scaled"):
        values = _from_e4m3(codes.flatten(1) if columnwise else rows(codes))
        block = (scales, 128) if x._is_2D_scaled else (scales.T, 1)
        return values * _spread(*block, 128, values.shape)
    is_fp4 = hasattr(x, "_amax_rowwise")
    scales = scales.T if columnwise and not is_fp4 else scales
    if getattr(x, "_with_gemm_swizzled_scales", False):
        scales = getattr(x, f"_{side}_scale_inv").flatten()[swizzled_offsets(*scales.shape)]
    if is_fp4:
        values = FP4[torch.stack([rows(codes) % 16, rows(codes) // 16], -1).flatten(1).long()]
        overall = getattr(x, f"_amax_{side}") / 2688
        return values * _spread(_from_e4m3(scales), 1, 16, values.shape) * overall
    values = rows(codes).T if columnwise else rows(codes)
    return _from_e4m3(values) * _spread((read_e8m0 or from_e8m0)(scales), 1, 32, values.shape)

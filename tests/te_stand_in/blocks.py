"""Block scaling, MXFP8 and NVFP4, in the memory layouts of TE's tensors."""

import torch
import torch.nn.functional as F

from simulated_gpu.cublas import require, swizzled_offsets, widened
from te_stand_in.architecture import CAPABILITY, IS_SM120, RELEASE, refuse_launch
from te_stand_in.tensors import rows, torch_dtype

FLOAT_MAX = torch.finfo(torch.float32).max
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_FP4_PAIRS = torch.cartesian_prod(FP4, FP4).flip(1)  # The low half of a byte comes first.

WIDTHS = {"Float8BlockQuantizer": 128, "MXFP8Quantizer": 32, "NVFP4Quantizer": 16}


def handles(quantizer):
    return type(quantizer).__name__ in WIDTHS


def is_blocked(x):
    return hasattr(x, "_rowwise_scale_inv")


def reduce_amax(amax, quantizer):
    if quantizer.with_amax_reduction:
        group = quantizer._canonicalized_amax_reduction_group()
        torch.distributed.all_reduce(amax, torch.distributed.ReduceOp.MAX, group)


def is_compact(quantizer):
    """From 2.5 to 2.11, block scaling has an untransposed layout for all-gathers."""
    return getattr(quantizer, "all_gather_usage", False)


def block_maxima(x, height, width):
    padded = F.pad(x.abs(), (0, -x.shape[1] % width, 0, -x.shape[0] % height))
    return padded.unfold(0, height, height).unfold(1, width, width).amax((2, 3))


def _spread(scales, height, width, shape):
    tiles = scales[:, None, :, None].expand(-1, height, -1, width)
    return tiles.reshape(len(scales) * height, scales.shape[1] * width)[: shape[0], : shape[1]]


def _to_fp8(x, fp8=torch.float8_e4m3fn):
    top = torch.finfo(fp8).max
    return x.clamp(-top, top).to(fp8).view(torch.uint8)


def _from_fp8(codes, fp8=torch.float8_e4m3fn):
    return widened(codes.view(fp8))


def _as_for_e4m3(maxima, fp8):
    """E5M2's largest value is 128 times that of E4M3, so the same scale rules serve both."""
    return maxima / 128 if fp8 == torch.float8_e5m2 else maxima


def _exact_scale(maxima, largest=FLOAT_MAX):
    scale = torch.div(torch.tensor(448.0), maxima).nan_to_num(posinf=largest)
    return scale.where((maxima > 0) & maxima.isfinite(), 1)


def block_scale(maxima):
    return torch.exp2(_exact_scale(maxima).frexp().exponent - 1.0)


def _block_scaling(x, dtype, quantizer, columnwise):
    height, fp8 = 128 if quantizer.block_scaling_dim == 2 else 1, torch_dtype(quantizer.dtype)
    maxima = _as_for_e4m3(block_maxima(x, height, 128).clamp(min=quantizer.amax_epsilon), fp8)
    if quantizer.force_pow_2_scales:
        scale = block_scale(maxima)
    else:
        emulated = CAPABILITY >= (10, 0) and RELEASE >= (2, 9)
        require(not emulated, "block scaling runs as MXFP8 here, and needs power of two scales")
        scale = _exact_scale(maxima, torch.finfo(dtype).max)
    codes = _to_fp8(x * _spread(scale, height, 128, x.shape), fp8)
    if is_compact(quantizer):
        require(height == 1, "the compact format is not supported for 2D block scaling")
        return (codes.T, 1 / scale.T, None) if columnwise else (codes, 1 / scale, None)
    return codes, 1 / (scale if height > 1 else scale.T), None


def e8m0_exponent(maxima):
    mantissa, exponent = (maxima * (1 / 448)).frexp()
    return ((exponent + 127 - (mantissa == 0.5).int()) * (mantissa > 0)).clamp(0, 254)


def from_e8m0(codes):
    return codes.view(torch.float8_e8m0fnu).float()


def _mxfp8(x, dtype, quantizer, columnwise):
    fp8 = torch_dtype(quantizer.dtype)
    exponents = e8m0_exponent(_as_for_e4m3(block_maxima(x, 1, 32), fp8)).to(torch.uint8)
    divisors = from_e8m0(exponents)
    if RELEASE < (2, 13):
        divisors = divisors.where(exponents > 0, 1)
    codes = _to_fp8(x / _spread(divisors, 1, 32, x.shape), fp8)
    return (codes.T, exponents.T, None) if columnwise else (codes, exponents, None)


def fp4_codes(scaled, stochastic):
    """Values are 0.5 apart up to 2, then 1 up to 4, then 2. So a code is the least of 3 lines."""
    magnitude = scaled.abs().clamp(max=6).nan_to_num(4).contiguous().double()
    position = (2 * magnitude).minimum(magnitude + 2).minimum(magnitude / 2 + 4)
    if stochastic:
        position = position.floor() + (torch.rand(scaled.shape) < position.frac())
    return position.round().long() + 8 * (scaled < 0)


def transform(x, quantizer):
    """With TE's own matrix."""
    return (x.reshape(-1, 16) @ quantizer.rht_matrix.float()).view(x.shape).bfloat16().float()


def _nvfp4(x, dtype, quantizer, columnwise):
    require(dtype == torch.bfloat16 or not quantizer.with_rht, "RHT is only supported for bfloat16")
    if columnwise and quantizer.with_rht:
        if IS_SM120 and RELEASE <= (2, 15) and x.shape[0] % 128 == x.shape[1] % 64 == 0:
            refuse_launch("rht_gemm_ntt_w_sfc")
        x = transform(x, quantizer)
    height, amax = 16 if quantizer.with_2d_quantization else 1, x.abs().max().reshape(1)
    reduce_amax(amax, quantizer)
    overall = torch.div(torch.tensor(2688.0), amax).clamp(max=FLOAT_MAX).where(amax > 0, 1)
    scales = _to_fp8(block_maxima(x, height, 16) * (overall * (1 / 6)))
    scales = scales.repeat_interleave(height, 0)
    factors = (1 / (_from_fp8(scales) * (1 / overall))).clamp(max=FLOAT_MAX)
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


def empty_copy(shape, quantizer, columnwise):
    """Codes, padded scales and amax."""
    width = WIDTHS[type(quantizer).__name__]
    scales_type = torch.float32 if width == 128 else torch.uint8
    return (
        torch.zeros(_codes_shape(shape, quantizer, columnwise), dtype=torch.uint8),
        torch.zeros(_scale_shape(quantizer, shape, columnwise), dtype=scales_type),
        torch.zeros(1) if width == 16 else None,
    )


def _codes_shape(shape, quantizer, columnwise):
    width = WIDTHS[type(quantizer).__name__]
    if width < 128 and (shape[:-1].numel() % width or shape[-1] % width):
        raise RuntimeError(f"this recipe needs dimensions that are multiples of {width}")
    if columnwise and width != 32 and not is_compact(quantizer):
        shape = (*shape[-1:], *shape[:-1]) if width == 128 else (shape[-1], shape[:-1].numel())
    return (*shape[:-1], shape[-1] // 2) if width == 16 else shape


def one_copy(x, quantizer, columnwise):
    if not x.numel():
        return empty_copy(x.shape, quantizer, columnwise)
    width = WIDTHS[type(quantizer).__name__]
    shape = _codes_shape(x.shape, quantizer, columnwise)
    matrix = (rows(x).T if columnwise else rows(x)).float()
    cast = {128: _block_scaling, 32: _mxfp8, 16: _nvfp4}[width]
    codes, scales, amax = cast(matrix, x.dtype, quantizer, columnwise)
    height, length = _scale_shape(quantizer, x.shape, columnwise)
    scales = F.pad(scales, (0, length - scales.shape[1], 0, height - scales.shape[0]))
    if swizzles(quantizer):
        scales = swizzle(scales.T if columnwise and width == 32 else scales).view(height, length)
    # `.data`, because TE's offloading would move the base of a view.
    return codes.contiguous().view(shape).data, scales.contiguous().data, amax


def swizzles(quantizer):
    since = {"MXFP8Quantizer": (2, 12), "NVFP4Quantizer": (2, 17)}.get(type(quantizer).__name__)
    return since is not None and since <= RELEASE and quantizer.optimize_for_gemm


def swizzle(scales):
    flat = scales.new_empty(scales.numel())
    flat[swizzled_offsets(*scales.shape)] = scales
    return flat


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
        raise RuntimeError(f"Input is missing {'column' if columnwise else 'row'}-wise usage")
    if hasattr(x, "_is_2D_scaled"):
        values = _from_fp8(
            codes.flatten(1) if columnwise else rows(codes), torch_dtype(x._fp8_dtype)
        )
        block = (scales, 128) if x._is_2D_scaled else (scales.T, 1)
        return values * _spread(*block, 128, values.shape)
    is_fp4 = hasattr(x, "_amax_rowwise")
    scales = scales.T if columnwise and not is_fp4 else scales
    if getattr(x, "_with_gemm_swizzled_scales", False):
        scales = getattr(x, f"_{side}_scale_inv").flatten()[swizzled_offsets(*scales.shape)]
    if is_fp4:
        values = _FP4_PAIRS.index_select(0, codes.flatten().int()).view(len(rows(codes)), -1)
        overall = getattr(x, f"_amax_{side}") / 2688
        return values * _spread(_from_fp8(scales), 1, 16, values.shape) * overall
    values = _from_fp8(rows(codes), torch_dtype(x._fp8_dtype))
    values = values.T if columnwise else values
    return values * _spread((read_e8m0 or from_e8m0)(scales), 1, 32, values.shape)

"""Faults of the block recipes' kernels, planted in TE's stand-in."""

import torch

from faults.in_kernels import kernel


@kernel("blocks:block_scale")
def block_scale_not_a_power_of_two(block_scale, maxima):
    """Block scaling uses FP32 scales although the recipe asks for powers of two"""
    return (448 / maxima).clamp(max=1e38).where(maxima > 0, 1)


@kernel("blocks:block_maxima")
def partial_block_shares_a_scale(block_maxima, x, height, width):
    """A partial block at the edge takes its neighbour's scale"""
    maxima = block_maxima(x, height, width)
    if x.shape[1] % width and maxima.shape[1] > 1:
        maxima[:, -1] = maxima[:, -2]
    return maxima


@kernel("gemm:product")
def block_gemm_gain(product, A, transa, B, transb, fast):
    """Block-scaled input gradients are 0.5% too large"""
    dgrad = hasattr(A, "_is_2D_scaled") and not transa and not transb
    return product(A, transa, B, transb, fast) * (1.005 if dgrad else 1)


@kernel("blocks:e8m0_exponent")
def mxfp8_scale_rounds_down(exponent, maxima):
    """MXFP8 scales follow the OCP rule and round down, so block maxima clip"""
    return (maxima.frexp().exponent + 118).clamp(0, 254)


@kernel("blocks:from_e8m0")
def mxfp8_nan_scale_decodes_to_inf(decode, codes):
    """MXFP8 scale byte 255 decodes to Inf instead of NaN"""
    return decode(codes).nan_to_num(torch.inf)


@kernel("blocks:dequantize")
def mxfp8_column_scales_shifted(dequantize, x, columnwise, *rest):
    """The backward GEMMs of MXFP8 read each column's scale from its neighbour"""
    if "MXFP8" in type(x).__name__ and columnwise:
        x._columnwise_scale_inv = x._columnwise_scale_inv.roll(1, 1)
    return dequantize(x, columnwise, *rest)


@kernel("blocks:dequantize")
def nvfp4_tensor_scale_ignored(dequantize, x, columnwise, *rest):
    """The GEMM ignores NVFP4's tensor-wide scale in the backward pass"""
    values = dequantize(x, columnwise, *rest)
    return values / x._amax_columnwise if columnwise and hasattr(x, "_amax_rowwise") else values


@kernel("blocks:fp4_codes")
def nvfp4_never_stochastic(codes, scaled, stochastic):
    """NVFP4 rounds gradients to nearest"""
    return codes(scaled, False)


@kernel("blocks:fp4_codes")
def nvfp4_stochastic_bias(codes, scaled, stochastic):
    """Stochastic rounding leans toward zero"""
    return codes(scaled * (0.99 if stochastic else 1), stochastic)


@kernel("blocks:fp4_codes")
def nvfp4_random_numbers_repeat(codes, scaled, stochastic):
    """Stochastic rounding draws the same numbers every time"""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return codes(scaled, stochastic)


@kernel("blocks:fp4_codes")
def nvfp4_threshold_misplaced(codes, scaled, stochastic):
    """NVFP4 rounds values from 4.9 up to 6, although 4 is nearer"""
    return codes(scaled * (1 + 0.03 * (scaled.abs() > 4.5) * (not stochastic)), stochastic)


@kernel("blocks:swizzle")
def swizzled_scales_miss_a_tile(swizzle, scales):
    """In the swizzled layout, the last tile of scales repeats the first"""
    flat = swizzle(scales)
    flat[-512:] = flat[:512].clone()
    return flat


@kernel("blocks:transform")
def nvfp4_hadamard_skipped(transform, x, quantizer):
    """NVFP4 skips the Hadamard transform"""
    return x

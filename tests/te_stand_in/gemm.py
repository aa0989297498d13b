"""The GEMM, with the operand rules of TE and cuBLASLt. It accumulates in FP32."""

import torch

from simulated_gpu.cublas import require, widened
from te_stand_in import blocks, casts
from te_stand_in.architecture import CAPABILITY, GEMM_TAKES_ANY_LAYOUT, IS_SM120
from te_stand_in.tensors import dense, rows, torch_dtype

_NO_ALGORITHM = "Unable to find suitable cuBLAS GEMM algorithm"


def multiply_fp8(left, right, fast):
    """`left @ right.T` of FP8 matrices."""
    return widened(left) @ widened(right).T


def _operand(x, transpose):
    """A matrix with the summed axis last, and its inverse scale."""
    if casts.is_quantized(x):
        columnwise = transpose and not GEMM_TAKES_ANY_LAYOUT
        matrix, scale_inv = rows(casts.stored_values(x, columnwise)), x._scale_inv[0]
        leading = matrix.shape[0 if columnwise else 1]
        require(leading % 16 == 0, "an FP8 GEMM needs leading dimensions that are multiples of 16")
    else:
        matrix, scale_inv = rows(dense(x)), 1.0
    return matrix.T if transpose else matrix, scale_inv


def _tf32(x):
    if x.dtype != torch.float32:
        return x.float()
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def product(A, transa, B, transb, fast):
    require(casts.is_quantized(A) == casts.is_quantized(B), "only one GEMM operand is quantized")
    if blocks.is_blocked(A):
        return _block_product(A, transa, B, transb)
    (left, left_scale), (right, right_scale) = _operand(B, transb), _operand(A, not transa)
    if not casts.is_quantized(A):
        return _tf32(left) @ _tf32(right).T
    require(CAPABILITY >= (8, 9), _NO_ALGORITHM)
    require(not left.dtype == right.dtype == torch.float8_e5m2, _NO_ALGORITHM)
    return multiply_fp8(left, right, fast) * (left_scale * right_scale)


def _block_product(A, transa, B, transb):
    left, right = blocks.dequantize(B, transb), blocks.dequantize(A, not transa)
    kind = type(A).__name__
    require(left.shape[1] % (32 if "NVFP4" in kind else 16) == 0, _NO_ALGORITHM)
    require(len(left) % 8 == len(right) % 8 == 0, "a block-scaled GEMM needs multiples of 8")
    require(not (IS_SM120 and "MXFP8" in kind and (transb or not transa)), _NO_ALGORITHM)
    return left @ right.T


def generic_gemm(
    A, transa, B, transb, D, quantizer, out_dtype, bias, bias_type, gelu, gelu_in, grad,
    workspace, workspace_size, accumulate, use_split_accumulator,
    comm_overlap=None, comm_type=None, extra_output=None, bulk_overlap=False, alpha=1.0, beta=None,
):  # fmt: skip
    if gelu or comm_overlap:
        raise NotImplementedError("the stand-in has no GELU epilogue and no overlapped GEMM")
    dtype = torch_dtype(out_dtype) if out_dtype is not None else (A if D is None else D).dtype
    result = product(A, transa, B, transb, fast=not use_split_accumulator) * alpha
    if not transb:
        result = result.view(*B.size()[:-1], result.shape[-1]).clone()
    if accumulate:
        result += D.float() * (1.0 if beta is None else beta)
    has_bias, bias_gradient = bias is not None and bias.numel() > 0, None
    if has_bias and grad:
        bias_gradient = casts.column_sums(_tf32(dense(B)), dtype)
    elif has_bias:
        result += bias.float()
    return [casts.emit(result, quantizer, dtype, D), bias_gradient, None, extra_output]


def te_general_grouped_gemm(
    A, transa, B, transb, D, dtype, sizes, biases, bias_type, single_output, gelu_in, grad,
    workspaces, workspace_size, accumulate, use_split_accumulator, sm_count,
):  # fmt: skip
    outputs = rows(D[0]).split(list(sizes)) if single_output else D
    for a, b, out, bias in zip(A, B, outputs, biases, strict=True):
        result = product(a, transa, b, transb, fast=not use_split_accumulator)
        if bias.numel() and grad:
            bias.copy_(casts.column_sums(_tf32(dense(b)), bias.dtype))
        elif bias.numel():
            result += bias.float()
        out.copy_(result + out if accumulate else result)
    return biases


KERNELS = {kernel.__name__: kernel for kernel in (generic_gemm, te_general_grouped_gemm)}

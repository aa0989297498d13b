"""The GEMM, with the operand rules that cuBLASLt has on Hopper. It accumulates in FP32."""

import torch

from te_stand_in import blocks, casts
from te_stand_in.tensors import dense, rows, torch_dtype


def multiply_fp8(left, right, fast):
    """`left @ right.T` of FP8 matrices."""
    return left.float() @ right.float().T


def _operand(x, transpose):
    """A matrix with the summed axis last, and its inverse scale."""
    if casts.is_quantized(x):
        matrix, scale_inv = rows(casts.stored_values(x, columnwise=transpose)), x._scale_inv[0]
    else:
        matrix, scale_inv = rows(dense(x)), 1.0
    return matrix.T if transpose else matrix, scale_inv


def _tf32(x):
    if x.dtype != torch.float32:
        return x.float()
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def product(A, transa, B, transb, fast):
    if blocks.is_blocked(A):
        return blocks.dequantize(B, transb) @ blocks.dequantize(A, not transa).T
    (left, left_scale), (right, right_scale) = _operand(B, transb), _operand(A, not transa)
    if casts.is_quantized(A) != casts.is_quantized(B):
        raise RuntimeError("one GEMM operand is quantized and the other is not")
    if not casts.is_quantized(A):
        return _tf32(left) @ _tf32(right).T
    if left.shape[1] % 16:
        raise RuntimeError("an FP8 GEMM needs a leading dimension that is a multiple of 16")
    if left.dtype == right.dtype == torch.float8_e5m2:
        raise RuntimeError("an FP8 GEMM cannot take two E5M2 operands")
    return multiply_fp8(left, right, fast) * (left_scale * right_scale)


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
        bias_gradient = casts.column_sums(dense(B), dtype)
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
            bias.copy_(casts.column_sums(dense(b), bias.dtype))
        elif bias.numel():
            result += bias.float()
        out.copy_(result + out if accumulate else result)
    return biases


KERNELS = {kernel.__name__: kernel for kernel in (generic_gemm, te_general_grouped_gemm)}

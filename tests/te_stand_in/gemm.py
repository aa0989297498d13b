"""The GEMM, with the operand rules of TE and cuBLASLt. It accumulates in FP32."""

import torch

from simulated_gpu.cublas import NO_ALGORITHM, Matmul, require, widened
from te_stand_in import activations, blocks, casts
from te_stand_in.architecture import CAPABILITY, GEMM_TAKES_ANY_LAYOUT, IS_SM120, RELEASE
from te_stand_in.tensors import dense, rows, torch_dtype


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
    alike = casts.is_quantized(A) == casts.is_quantized(B)
    require(alike, "Inputs A and B to GEMM need to have compatible scaling modes")
    if blocks.is_blocked(A):
        return _block_product(A, transa, B, transb)
    (left, left_scale), (right, right_scale) = _operand(B, transb), _operand(A, not transa)
    if not casts.is_quantized(A):
        return _tf32(left) @ _tf32(right).T
    return multiply_fp8(left, right, fast) * (left_scale * right_scale)


def _block_product(A, transa, B, transb):
    left, right = blocks.dequantize(B, transb), blocks.dequantize(A, not transa)
    kind = type(A).__name__
    require(left.shape[1] % (32 if "NVFP4" in kind else 16) == 0, NO_ALGORITHM)
    require(len(left) % 8 == len(right) % 8 == 0, "a block-scaled GEMM needs multiples of 8")
    require(not (IS_SM120 and "MXFP8" in kind and (transb or not transa)), NO_ALGORITHM)
    return left @ right.T


def _matrix_shape(x):
    """Also of a tensor that has only its column-wise copy."""
    if not casts.is_quantized(x):
        return x.shape[:-1].numel(), x.shape[-1]
    names = (
        ("_rowwise_data", "_columnwise_data") if blocks.is_blocked(x) else ("_data", "_transpose")
    )
    data, transposed = (getattr(x, name) for name in names)
    packed = 2 if "NVFP4" in type(x).__name__ else 1
    if data is None and "MXFP8" not in type(x).__name__:
        return transposed.shape[1:].numel() * packed, len(transposed)
    height, length = _matrix_shape(transposed if data is None else data)
    return height, length * packed


def _element_type(x):
    if not casts.is_quantized(x):
        return x.dtype
    return torch_dtype(x._fp8_dtype) if hasattr(x, "_fp8_dtype") else torch.uint8  # FP4's pairs.


def launch(A, transa, B, transb, bias, fast):
    """The product alone. TE does not call cuBLAS without tokens, so then no rule applies."""
    a, b = _matrix_shape(A), _matrix_shape(B)
    if 0 in a or 0 in b:
        return torch.zeros(b[transb], a[not transa])
    bias_type = bias.dtype if bias is not None and bias.numel() else None
    types = _element_type(A), _element_type(B), bias_type
    Matmul(CAPABILITY, *types, hasattr(A, "_is_2D_scaled"), fast).check()
    return product(A, transa, B, transb, fast)


def _bias_gradient(dy, dtype):
    return casts.column_sums(_tf32(dense(dy)), dtype)


def generic_gemm(
    A, transa, B, transb, D, quantizer, out_dtype, bias, bias_type, gelu, gelu_in, grad,
    workspace, workspace_size, accumulate, use_split_accumulator,
    comm_overlap=None, comm_type=None, extra_output=None, bulk_overlap=False, alpha=1.0, beta=None,
):  # fmt: skip
    if comm_overlap:
        raise NotImplementedError("the stand-in has no overlapped GEMM")
    require(accumulate or not beta, "Trying to use non-zero beta while not accumulating")
    dtype = torch_dtype(out_dtype) if out_dtype is not None else (A if D is None else D).dtype
    require(D is None or casts.is_quantized(D) or D.dtype == dtype, "GEMM output has invalid dtype")
    result = launch(A, transa, B, transb, bias, fast=not use_split_accumulator) * alpha
    if not transb:
        result = result.view(*B.size()[:-1], result.shape[-1]).clone()
    if accumulate and beta != 0:
        result += D.float() * (1.0 if beta is None else beta)
    has_bias, bias_gradient, before_gelu = bias is not None and bias.numel() > 0, None, None
    if has_bias and grad:
        bias_gradient = _bias_gradient(B, dtype)
    elif has_bias:
        result += bias.float()
    if gelu and grad:
        result = activations.derivative(activations.PLAIN["gelu"], result, gelu_in).view_as(result)
    elif gelu:
        require(not hasattr(A, "_is_2D_scaled"), "block scaling has no GELU epilogue")
        before_gelu = result.to(torch_dtype(bias_type) if casts.is_quantized(A) else dtype)
        result = activations.PLAIN["gelu"](result)
    if quantizer is not None:
        require(not accumulate, "Accumulation mode not supported with FP8 GEMM output")
        result = _before_output_cast(result, A, quantizer, dtype)
    return [casts.emit(result, quantizer, dtype, D), bias_gradient, before_gelu, extra_output]


def _before_output_cast(result, A, quantizer, dtype):
    """cuBLAS writes FP8 only with one known scale. From 2.8 on, TE casts the rest afterwards."""
    per_tensor = casts.is_quantized(A) and not blocks.is_blocked(A)
    if per_tensor and casts.is_delayed(quantizer):
        return result
    require(RELEASE >= (2, 8) or (per_tensor and not blocks.handles(quantizer)), NO_ALGORITHM)
    # Current scaling's `scale` is passed to cuBLAS, and in 2.7 it is uninitialized memory.
    return result.to(dtype) * (torch.nan if RELEASE == (2, 7) else 1)


def te_general_grouped_gemm(
    A, transa, B, transb, D, dtype, sizes, biases, bias_type, single_output, gelu_in, grad,
    workspaces, workspace_size, accumulate, use_split_accumulator, sm_count,
):  # fmt: skip
    outputs = rows(D[0]).split(list(sizes)) if single_output else D
    for a, b, out, bias in zip(A, B, outputs, biases, strict=True):
        result = launch(a, transa, b, transb, bias, fast=not use_split_accumulator)
        if bias.numel() and grad:
            bias.copy_(_bias_gradient(b, bias.dtype))
        elif bias.numel():
            result += bias.float()
        out.copy_(result + out if accumulate else result)
    return biases


KERNELS = {kernel.__name__: kernel for kernel in (generic_gemm, te_general_grouped_gemm)}

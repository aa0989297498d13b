"""MXFP8 scale byte 255 dequantizes to Inf instead of NaN, and from 2.6 byte 0 to 0 instead of
2^-127.
"""

import sys

import torch
from transformer_engine.pytorch.tensor.mxfp8_tensor import MXFP8Quantizer
from transformer_engine_torch import DType

workaround = "--workaround" in sys.argv
x = MXFP8Quantizer(DType.kFloat8E4M3)(torch.ones(128, 128, device="cuda"))
x._rowwise_scale_inv.fill_(255)  # E8M0's NaN.
values = x.dequantize(dtype=torch.float32)
if workaround:
    values[values.isinf()] = torch.nan
print(f"expected NaN under the scale byte 255, got {values[0, 0].item()}")
sys.exit(0 if values.isnan().all() else "BUG")

"""The MXFP8 cast multiplies by 1 instead of 2^127 under scale byte 0, so such blocks become
zero.
"""

import sys

import torch
from transformer_engine.pytorch.tensor.mxfp8_tensor import MXFP8Quantizer
from transformer_engine_torch import DType

workaround = "--workaround" in sys.argv
x = torch.full((128, 128), 2.0**-120, device="cuda")
cast = MXFP8Quantizer(DType.kFloat8E4M3)(x * 2.0**16 if workaround else x)
element = cast._rowwise_data.view(torch.float8_e4m3fn)[0, 0].float().item()
print(f"expected 2^-120 to be stored as an element of 128 or 256, got {element}")
sys.exit("BUG" if element == 0 else 0)

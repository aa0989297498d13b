"""The multi-tensor kernels keep a tensor's size in 32 bits, and then skip it or leave its
memory.
"""

import sys

import torch
from transformer_engine.pytorch.optimizers import multi_tensor_applier, multi_tensor_scale

workaround = "--workaround" in sys.argv
x = torch.ones(2**31 + 2**16, dtype=torch.bfloat16, device="cuda")
parts = list(x.chunk(2)) if workaround else [x]
overflowed = torch.zeros(1, dtype=torch.int32, device="cuda")
try:
    multi_tensor_applier(multi_tensor_scale, overflowed, [parts, parts], 2.0)
    got = x[-1].item()
except RuntimeError as error:
    if "CUDA" not in str(error):
        raise
    print(f"expected a scaled tensor, got {error!r}")
    sys.exit("BUG")
print(f"expected the last element to double from 1, got {got}")
sys.exit("BUG" if got != 2 else 0)

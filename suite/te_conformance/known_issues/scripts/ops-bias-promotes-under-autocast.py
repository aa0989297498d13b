"""Under torch.autocast, te.ops.Bias adds its FP32 bias uncast, so the output is FP32."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
layer = te.ops.Linear(32, 32, dtype=torch.bfloat16 if workaround else torch.float32)
with torch.autocast("cuda", torch.bfloat16):
    y = layer(torch.randn(32, 32, device="cuda", requires_grad=True))
print(f"expected an output in torch.bfloat16, got {y.dtype}")
sys.exit("BUG" if y.dtype != torch.bfloat16 else 0)

"""LayerNormMLP asks its GEMMs for 16-bit weight gradients, and raises on an FP32 main_grad."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
layer = te.LayerNormMLP(32, 32, fuse_wgrad_accumulation=True, params_dtype=torch.bfloat16)
for weight in (layer.fc1_weight, layer.fc2_weight):
    weight.main_grad = torch.zeros_like(weight, dtype=None if workaround else torch.float32)
y = layer(torch.randn(32, 32, dtype=torch.bfloat16, device="cuda", requires_grad=True))
try:
    y.sum().backward()
except RuntimeError as error:
    if "invalid dtype" not in str(error):
        raise
    print(f"expected a backward pass, got {error!r}")
    sys.exit("BUG")
print("expected a backward pass, and nothing raised")

"""Gated activations in FP32 ask for more shared memory than this GPU has, and the launch fails."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
dtype = torch.bfloat16 if workaround else torch.float32
layer = te.LayerNormMLP(128, 256, activation="swiglu", params_dtype=dtype)
x = torch.randn(128, 128, dtype=dtype, device="cuda", requires_grad=True)
try:
    with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
        y = layer(x)
    y.sum().backward()
except RuntimeError as error:
    if "cast_gated_tma" not in str(error):
        raise
    print(f"expected a forward and a backward pass, got {error!r}")
    sys.exit("BUG")
print("expected a forward and a backward pass, and nothing raised")

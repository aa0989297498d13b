"""backward_override='high_precision' multiplies a 16-bit gradient by the FP32 weight, which
cuBLAS refuses.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
override = "dequantized" if workaround else "high_precision"
layer = te.Linear(32, 32)
with (
    torch.autocast("cuda", torch.bfloat16),
    te.autocast(recipe=recipe.Float8CurrentScaling(backward_override=override)),
):
    y = layer(torch.randn(32, 32, device="cuda", requires_grad=True))
try:
    y.sum().backward()
except RuntimeError as error:
    if "cuBLAS" not in str(error):
        raise
    print(f"expected a backward pass, got {error!r}")
    sys.exit("BUG")
print("expected a backward pass, and nothing raised")

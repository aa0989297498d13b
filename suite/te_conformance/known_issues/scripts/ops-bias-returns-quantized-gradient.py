"""When only its bias is trained, te.ops.Linear hands autograd a quantized gradient and raises."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
layer = te.ops.Linear(32, 32)
layer.weight.requires_grad_(False)
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    y = layer(torch.randn(32, 32, device="cuda", requires_grad=workaround))
try:
    y.backward(torch.ones_like(y))
except RuntimeError as error:
    if "expected Variable or None" not in str(error):
        raise
    print(f"expected a backward pass, got {error!r}")
    sys.exit("BUG")
print("expected a backward pass, and nothing raised")

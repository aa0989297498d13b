"""Float8Tensor.view() with a whole shape as its argument gives the transposed copy that shape
too.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
middle = [] if workaround else [te.ops.Quantize()]
model = te.ops.Sequential(te.ops.LayerNorm(128), *middle, te.ops.Linear(128, 256))
with te.autocast(recipe=recipe.DelayedScaling()):
    y = model(torch.randn(64, 128, device="cuda", requires_grad=True))
try:
    y.backward(torch.ones_like(y))
except RuntimeError as error:
    if "in function" not in str(error):
        raise
    print(f"expected a backward pass, got {error!r}")
    sys.exit("BUG")
print("expected a backward pass, and nothing raised")

"""LayerNormMLP(checkpoint=True) leaves the old delayed scales in place after its backward pass."""

import inspect
import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
if "checkpoint" not in inspect.signature(te.LayerNormMLP).parameters:
    print("this release has no checkpoint=True")
    sys.exit()
layer, x = (
    te.LayerNormMLP(32, 32, checkpoint=not workaround),
    torch.randn(32, 32, device="cuda", requires_grad=True),
)
with te.autocast(recipe=recipe.DelayedScaling()):
    y = te.checkpoint(layer, x) if workaround else layer(x)
y.sum().backward()
scale = layer.fp8_meta["scaling_fwd"].scale[0].item()
print(f"expected the input scale to have moved from 1 in a step, got {scale:.1f}")
sys.exit("BUG" if scale == 1 else 0)

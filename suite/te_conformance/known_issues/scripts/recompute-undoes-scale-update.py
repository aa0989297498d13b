"""The second forward pass of te.checkpoint undoes the update of the forward scales."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
layer, x = te.Linear(32, 32), torch.randn(32, 32, device="cuda", requires_grad=True)
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    y = layer(x) if workaround else te.checkpoint(layer, x)
y.sum().backward()
scale = layer.fp8_meta["scaling_fwd"].scale[0].item()
print(f"expected an input scale of {448 / x.abs().max():.1f} after a step, got {scale:.1f}")
sys.exit("BUG" if scale == 1 else 0)

"""A module that returns from current to delayed scaling keeps its scales at 1."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
if not hasattr(recipe, "Float8CurrentScaling"):
    print("this release has no current scaling")
    sys.exit()
layer, x = te.Linear(32, 32), torch.randn(32, 32, device="cuda", requires_grad=True)
for now in (recipe.DelayedScaling(), recipe.Float8CurrentScaling(), recipe.DelayedScaling()):
    if workaround:
        layer.fp8_meta.pop("buffer_index_and_autocast_key", None)
    with te.fp8_autocast(fp8_recipe=now):
        y = layer(x)
    y.sum().backward()
scale = layer.fp8_meta["scaling_fwd"].scale[0].item()
print(f"expected an input scale of {448 / x.abs().max():.1f}, got {scale:.1f}")
sys.exit("BUG" if scale == 1 else 0)

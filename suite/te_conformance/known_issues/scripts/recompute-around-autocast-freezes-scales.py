"""With autocast opened inside a reentrant te.checkpoint, the forward scales stay at 1."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
layer, x = te.Linear(32, 32), torch.randn(32, 32, device="cuda", requires_grad=True)


def block(x):
    with te.autocast(recipe=recipe.DelayedScaling()):
        return layer(x)


with te.autocast(enabled=workaround, recipe=recipe.DelayedScaling()):
    y = te.checkpoint(layer if workaround else block, x)
try:
    y.sum().backward()
except KeyError as error:
    print(f"this release raises instead: {error!r}")
    sys.exit()
scale = layer.fp8_meta["scaling_fwd"].scale[0].item()
print(f"expected an input scale of {448 / x.abs().max():.1f} after a step, got {scale:.1f}")
sys.exit("BUG" if scale == 1 else 0)

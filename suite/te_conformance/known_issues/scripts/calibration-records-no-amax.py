"""autocast(enabled=False, calibrating=True) records no amax on Linear and LayerNormLinear."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
layer, x = te.Linear(32, 32), torch.randn(32, 32, device="cuda", requires_grad=True)
with te.fp8_autocast(
    enabled=workaround, calibrating=not workaround, fp8_recipe=recipe.DelayedScaling()
):
    layer(x)
amax = layer.fp8_meta["scaling_fwd"].amax_history[:, 0].max().item()
print(f"expected a recorded amax of {x.abs().max():.2f}, got {amax:.2f}")
sys.exit("BUG" if amax == 0 else 0)

"""te.checkpoint recomputes outside autocast, so modules inside it take another path."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

workaround = "--workaround" in sys.argv
layer, x, states = te.Linear(32, 32), torch.randn(32, 32, device="cuda", requires_grad=True), []
layer.register_forward_pre_hook(lambda *_: states.append(FP8GlobalStateManager.is_fp8_enabled()))
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    y = layer(x) if workaround else te.checkpoint(layer, x)
y.sum().backward()
print(f"expected FP8 to be on in every pass, got {states}")
sys.exit(0 if all(states) else "BUG")

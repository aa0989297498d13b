"""LayerNormMLP(checkpoint=True) takes an FP8 parameter that came through a saved-tensor hook for
frozen.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
with te.quantized_model_init(recipe=recipe.Float8CurrentScaling()):
    layer = te.LayerNormMLP(32, 32, checkpoint=not workaround)
with te.autocast(recipe=recipe.Float8CurrentScaling()):
    y = te.checkpoint(
        layer, torch.randn(32, 32, device="cuda", requires_grad=True), use_reentrant=False
    )
y.sum().backward()
missing = layer.fc1_weight.grad is None
print(f"expected a gradient for the weight, got {'none' if missing else 'one'}")
sys.exit("BUG" if missing else 0)

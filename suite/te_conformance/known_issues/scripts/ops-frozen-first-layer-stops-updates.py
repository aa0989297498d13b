"""A first te.ops layer without a backward pass is still chosen to update the gradient scales, so
they never move.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
first, second = te.ops.BasicLinear(32, 32).requires_grad_(False), te.ops.BasicLinear(32, 32)
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    y = second(first(torch.randn(32, 32, device="cuda", requires_grad=workaround)))
y.backward(torch.ones_like(y))
scale = second.get_quantizer("backward", 0).scale.item()
print(f"expected a gradient scale of 57344 after a step, got {scale:.0f}")
sys.exit("BUG" if scale == 1 else 0)

"""te.checkpoint does not recognise te.ops, and recomputes them outside FP8."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

workaround = "--workaround" in sys.argv
layer, x = te.ops.Linear(32, 32, bias=False), torch.randn(32, 32, device="cuda", requires_grad=True)
states, is_on = [], FP8GlobalStateManager.is_fp8_enabled
layer.register_forward_pre_hook(lambda *_: states.append(is_on()))
scaling = getattr(recipe, "Float8CurrentScaling", recipe.MXFP8BlockScaling)()


def block(x):
    with te.fp8_autocast(fp8_recipe=scaling):
        return layer(x)


with te.fp8_autocast(enabled=not workaround, fp8_recipe=scaling):
    y = te.checkpoint(block if workaround else layer, x)
y.backward(torch.ones_like(y))
print(f"expected FP8 to be on in both passes, got {states}")
sys.exit(0 if all(states) else "BUG")

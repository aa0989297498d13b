"""The extra scale updates of recompute roll the history, or move a scale that the step still
needs.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv


def gradient(call):
    torch.manual_seed(0)
    layer, x = te.Linear(32, 32), torch.randn(32, 32, device="cuda", requires_grad=True)
    with te.fp8_autocast(
        fp8_recipe=getattr(recipe, "Float8CurrentScaling", recipe.MXFP8BlockScaling)()
        if workaround
        else recipe.DelayedScaling()
    ):
        y = call(layer, call(layer, x))
    y.backward(torch.randn_like(y))
    return x.grad


differing = (gradient(te.checkpoint) != gradient(lambda layer, x: layer(x))).sum().item()
print(f"expected recompute to change no element of the gradient, got {differing}")
sys.exit("BUG" if differing else 0)

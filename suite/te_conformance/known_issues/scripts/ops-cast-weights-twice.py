"""te.ops.Linear casts its weight again in the backward pass, under delayed scaling with a newer
scale.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
layer = (te.Linear if workaround else te.ops.Linear)(32, 32, bias=False)
x = torch.eye(32, device="cuda", requires_grad=True)
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling(fp8_format=recipe.Format.E4M3)):
    y = layer(x)
y.backward(x.detach())  # With these identities, each pass shows the weight that it used.
differing = (x.grad != y.T).sum().item()
print(f"expected both passes to use one cast, got {differing} elements that differ")
sys.exit("BUG" if differing else 0)

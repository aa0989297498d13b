"""The norms, activations and GroupedLinear of te.ops quantize for the backward pass despite
backward_override.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
if not hasattr(recipe.Float8CurrentScaling, "backward_override"):
    print("this release has no backward_override")
    sys.exit()
linear, activation = te.ops.Linear(32, 32, bias=False), te.ops.ReLU()
model = (torch.nn.Sequential if workaround else te.ops.Sequential)(linear, activation)
x, dy = torch.randn(32, 32, device="cuda", requires_grad=True), torch.randn(32, 32, device="cuda")
with te.autocast(recipe=recipe.Float8CurrentScaling(backward_override="high_precision")):
    y = model(x)
y.backward(dy)
wanted = (dy * (y > 0)) @ linear.weight
error = ((x.grad - wanted).norm() / wanted.norm()).item()
print(f"expected an error under 0.01 in the input's gradient, got {error:.4f}")
sys.exit("BUG" if error > 0.01 else 0)

"""One pass outside autocast discards the FP8 state of te.ops."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
layer, second = te.ops.Linear(32, 32, bias=False), te.ops.Linear(32, 32, bias=False)
x = 1000 * torch.randn(
    32, 32, device="cuda", requires_grad=True
)  # It saturates under the initial scale of 1.
for _ in range(2):
    with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
        y = layer(x)
    with torch.no_grad():
        (second if workaround else layer)(x)
wanted = x @ layer.weight.T
error = ((y - wanted).norm() / wanted.norm()).item()
print(f"expected an error of about 0.04 in the second step, got {error:.2f}")
sys.exit("BUG" if error > 0.2 else 0)

"""The amax of a pass under no_grad leaks into the next training step's scale update."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
layer, second, x = (
    te.Linear(32, 32),
    te.Linear(32, 32),
    torch.randn(32, 32, device="cuda", requires_grad=True),
)
with torch.no_grad(), te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    second.weight.copy_(layer.weight)
    (second if workaround else layer)(100 * x)
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    y = layer(x)
y.sum().backward()
wanted, got = 448 / x.abs().max().item(), layer.fp8_meta["scaling_fwd"].scale[0].item()
print(f"expected the training batch's scale of {wanted:.2f}, got {got:.2f}")
sys.exit("BUG" if got < wanted / 2 else 0)

"""A module that has already run ignores a new margin."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
layer, x = te.Linear(32, 32), torch.randn(32, 32, device="cuda", requires_grad=True)
for margin in (3 if workaround else 0, 3):
    with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling(margin=margin)):
        y = layer(x)
    y.sum().backward()
wanted, got = 448 / x.abs().max().item() / 2**3, layer.fp8_meta["scaling_fwd"].scale[0].item()
print(f"expected a scale of {wanted:.1f} under margin=3, got {got:.1f}")
sys.exit("BUG" if got > 2 * wanted else 0)

"""The deep copy of a module that has run never updates its delayed scales."""

import copy
import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
layer, x = te.Linear(32, 32), torch.randn(32, 32, device="cuda", requires_grad=True)
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    layer(x)
second = te.Linear(32, 32) if workaround else copy.deepcopy(layer)
second.load_state_dict(dict(layer.named_parameters()), strict=False)
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    second(8 * x)
wanted, got = 448 / 8 / x.abs().max().item(), second.fp8_meta["scaling_fwd"].scale[0].item()
print(f"expected the copy's scale to fall to {wanted:.1f}, got {got:.1f}")
sys.exit("BUG" if got > 2 * wanted else 0)

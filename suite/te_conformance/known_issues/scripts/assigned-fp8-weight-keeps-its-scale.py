"""An FP8 parameter that is loaded with assign=True is cut off from its module's delayed scale,
and saturates once it grows.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
with te.fp8_model_init(recipe=recipe.DelayedScaling()):
    layer, source = (te.Linear(32, 32, bias=False) for _ in range(2))
layer.load_state_dict({"weight": source.weight.detach()}, strict=False, assign=not workaround)
for _ in range(2):
    layer.weight.detach().copy_(torch.full((32, 32), 1000.0, device="cuda"))
    with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
        y = layer(torch.ones(32, 32, device="cuda"))
    y.sum().backward()
got = layer.weight.float()[0, 0].item()
print(f"expected the scale to follow a weight of 1000, got {got:.0f}")
sys.exit("BUG" if got < 900 else 0)

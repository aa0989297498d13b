"""GroupedLinear hands NVFP4's scales to cuBLAS unswizzled."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
if not hasattr(recipe, "NVFP4BlockScaling"):
    print("this release has no NVFP4")
    sys.exit()
layer = te.GroupedLinear(2, 256, 256, bias=False, params_dtype=torch.bfloat16)
# Each row has its own magnitude, so that a misplaced scale shows.
x = (torch.randn(512, 256, device="cuda") * torch.randn(512, 1, device="cuda").exp()).bfloat16()
wanted = layer(x, [256, 256]).float()
with te.fp8_autocast(
    fp8_recipe=recipe.Float8CurrentScaling() if workaround else recipe.NVFP4BlockScaling()
):
    got = layer(x, [256, 256]).float()
error = ((got - wanted).norm() / wanted.norm()).item()
print(f"expected an error of 0.2 or less, got {error:.2f}")
sys.exit(0 if error < 0.4 else "BUG")

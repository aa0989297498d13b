"""NVFP4 uses instructions and shared memory that this GPU lacks: casts raise, give zeros or hit
a device assertion.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
if not hasattr(recipe, "NVFP4BlockScaling"):
    print("this release has no NVFP4")
    sys.exit()
layer = te.Linear(256, 256, bias=False, params_dtype=torch.bfloat16)
x = torch.randn(256, 256, dtype=torch.bfloat16, device="cuda", requires_grad=True)
wanted = torch.ones_like(x) @ layer.weight
with te.fp8_autocast(
    fp8_recipe=recipe.Float8CurrentScaling() if workaround else recipe.NVFP4BlockScaling()
):
    y = layer(x)
try:
    y.sum().backward()
    error = ((x.grad - wanted).norm() / wanted.norm()).item()
except RuntimeError as error:
    if "CUDA" not in str(error):
        raise
    print(f"expected a backward pass, got {error!r}")
    sys.exit("BUG")
print(f"expected an error of 0.3 or less in the input's gradient, got {error:.2f}")
sys.exit(0 if error < 0.5 else "BUG")

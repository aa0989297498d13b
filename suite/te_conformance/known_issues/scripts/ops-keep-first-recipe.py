"""te.ops keep the quantizers of their first recipe, and run with them or raise under another."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
if not hasattr(recipe, "Float8CurrentScaling"):
    print("this release has no current scaling")
    sys.exit()
layer, x = te.ops.BasicLinear(32, 32), torch.randn(32, 32, device="cuda", requires_grad=True)
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    layer(x)
if workaround:
    layer = te.ops.BasicLinear(32, 32)
try:
    with te.fp8_autocast(fp8_recipe=recipe.Float8CurrentScaling()):
        layer(x)
except RuntimeError as error:
    if "recipe is enabled, but" not in str(error):
        raise
    print(f"expected a pass under the second recipe, got {error!r}")
    sys.exit("BUG")
got = type(layer.get_quantizer("forward", 0)).__name__
print(f"expected a Float8CurrentScalingQuantizer, got a {got}")
sys.exit("BUG" if got == "Float8Quantizer" else 0)

"""te.ops that are built on the meta device quantize their parameters for the GPU's default
recipe.
"""

import sys

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch.fp8 import check_mxfp8_support

workaround = "--workaround" in sys.argv
wanted = (
    recipe.DelayedScaling() if check_mxfp8_support()[0] else recipe.Float8CurrentScaling()
)  # Not the default.
with te.fp8_model_init(recipe=wanted):
    layer = te.ops.BasicLinear(32, 32, device="cuda" if workaround else "meta")
    made = type(te.ops.BasicLinear(32, 32).weight._quantizer).__name__
if layer.weight.is_meta:
    layer.reset_parameters()
got = type(getattr(layer.weight, "_quantizer", None)).__name__
print(f"expected the weight to get a {made}, got a {got}")
sys.exit("BUG" if got not in (made, "NoneType") else 0)

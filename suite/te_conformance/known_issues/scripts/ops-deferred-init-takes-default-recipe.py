"""te.ops that are built on the meta device quantize their parameters for the GPU's default
recipe.
"""

import sys

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch.fp8 import get_default_fp8_recipe

workaround = "--workaround" in sys.argv
is_delayed_by_default = get_default_fp8_recipe().delayed()
wanted = recipe.Float8CurrentScaling() if is_delayed_by_default else recipe.DelayedScaling()
with te.fp8_model_init(recipe=wanted):
    layer = te.ops.BasicLinear(32, 32, device="cuda" if workaround else "meta")
    made = type(te.ops.BasicLinear(32, 32).weight._quantizer).__name__
if layer.weight.is_meta:
    layer.reset_parameters()
got = type(getattr(layer.weight, "_quantizer", None)).__name__
print(f"expected the weight to get a {made}, got a {got}")
sys.exit("BUG" if got not in (made, "NoneType") else 0)

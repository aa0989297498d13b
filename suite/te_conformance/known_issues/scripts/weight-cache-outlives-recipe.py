"""A weight that was cached under one recipe is handed to the cast of the next, which has another
format.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
layer, x = te.Linear(128, 128), torch.randn(128, 128, device="cuda", requires_grad=True)
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    layer(x, is_first_microbatch=True)
if workaround:
    layer = te.Linear(128, 128)
try:
    with te.fp8_autocast(
        fp8_recipe=getattr(recipe, "Float8BlockScaling", recipe.MXFP8BlockScaling)()
    ):
        layer(x, is_first_microbatch=True)
except AttributeError as error:
    if "_rowwise_data" not in str(error):
        raise
    print(f"expected a pass under the second recipe, got {error!r}")
    sys.exit("BUG")
print("expected a pass under the second recipe, and nothing raised")

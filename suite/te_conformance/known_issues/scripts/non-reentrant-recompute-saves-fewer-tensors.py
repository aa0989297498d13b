"""A non-reentrant te.checkpoint keeps a transposed weight that its second pass does not, and
backward raises.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch.fp8 import check_mxfp8_support

workaround = "--workaround" in sys.argv
layer = te.Linear(32, 32)
x = torch.randn(32, 32, device="cuda", requires_grad=workaround)
with te.fp8_autocast(
    fp8_recipe=recipe.MXFP8BlockScaling() if check_mxfp8_support()[0] else recipe.DelayedScaling()
):
    y = te.checkpoint(layer, x, use_reentrant=False)
try:
    y.sum().backward()
except IndexError as error:
    if "list index" not in str(error):
        raise
    print(f"expected a backward pass, got {error!r}")
    sys.exit("BUG")
print("expected a backward pass, and nothing raised")

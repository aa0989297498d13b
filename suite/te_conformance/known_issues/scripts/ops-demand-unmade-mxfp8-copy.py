"""Without a weight gradient, te.ops.Linear makes no column-wise copy of its input, and then
raises for lack of it.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
layer = (te.Linear if workaround else te.ops.Linear)(128, 128)
layer.weight.requires_grad_(False)
try:
    with te.fp8_autocast(fp8_recipe=recipe.MXFP8BlockScaling()):
        layer(torch.randn(128, 128, device="cuda", requires_grad=True))
except RuntimeError as error:
    if "column-wise usage" not in str(error):
        raise
    print(f"expected an output, got {error!r}")
    sys.exit("BUG")
print("expected an output, and nothing raised")

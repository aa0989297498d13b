"""A pass that needs no input gradient frees a block-scaled parameter's column-wise copy, and the
next one that does raises.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch.fp8 import check_mxfp8_support

workaround = "--workaround" in sys.argv
blocks = recipe.MXFP8BlockScaling() if check_mxfp8_support()[0] else recipe.Float8BlockScaling()
with te.fp8_model_init(enabled=not workaround, recipe=blocks):
    layer, x = te.Linear(128, 128), torch.randn(128, 128, device="cuda", requires_grad=True)
with torch.no_grad(), te.fp8_autocast(fp8_recipe=blocks):
    layer(x)
try:
    with te.fp8_autocast(fp8_recipe=blocks):
        y = layer(x)
    y.sum().backward()
except (RuntimeError, AssertionError) as error:
    if "column" not in str(error):
        raise
    print(f"expected a training step after validation, got {error!r}")
    sys.exit("BUG")
print("expected a training step after validation, and nothing raised")

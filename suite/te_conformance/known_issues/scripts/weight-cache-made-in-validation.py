"""A weight cache first made without gradients lacks the column-wise copy that training needs."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch.fp8 import check_mxfp8_support

workaround = "--workaround" in sys.argv
in_blocks = getattr(recipe, "NVFP4BlockScaling", recipe.MXFP8BlockScaling)
try:
    for kind in [recipe.DelayedScaling, in_blocks][: 1 + check_mxfp8_support()[0]]:
        layer, x = (
            te.Linear(128, 128, params_dtype=torch.bfloat16),
            torch.randn(128, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True),
        )
        with torch.no_grad(), te.fp8_autocast(fp8_recipe=kind()):
            layer(x, is_first_microbatch=None if workaround else True)
        with te.fp8_autocast(fp8_recipe=kind()):
            y = layer(x, is_first_microbatch=True)
        y.sum().backward()
except RuntimeError as error:
    if "column" not in str(error):
        raise
    print(f"expected a training step after validation, got {error!r}")
    sys.exit("BUG")
print("expected a training step after validation, and nothing raised")

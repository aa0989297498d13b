"""GroupedLinear has only delayed scaling."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
other = getattr(recipe, "Float8CurrentScaling", recipe.MXFP8BlockScaling)
layer, x = te.GroupedLinear(2, 32, 32), torch.randn(64, 32, device="cuda", requires_grad=True)
try:
    with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling() if workaround else other()):
        layer(x, [32, 32])
except NotImplementedError as error:
    if "does not yet support" not in str(error):
        raise
    print(f"expected an output, got {error!r}")
    sys.exit("BUG")
print("expected an output, and nothing raised")

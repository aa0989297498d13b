"""A cached weight cannot be reconstructed, so deepcopy raises."""

import copy
import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch.fp8 import check_mxfp8_support

workaround = "--workaround" in sys.argv
layer = te.Linear(32, 32)
with te.fp8_autocast(
    fp8_recipe=recipe.MXFP8BlockScaling() if check_mxfp8_support()[0] else recipe.DelayedScaling()
):
    layer(torch.randn(32, 32, device="cuda", requires_grad=True), is_first_microbatch=True)
try:
    second = te.Linear(32, 32) if workaround else copy.deepcopy(layer)
    second.load_state_dict(dict(layer.named_parameters()), strict=False)
except TypeError as error:
    if "__new__() missing" not in str(error):
        raise
    print(f"expected a copy, got {error!r}")
    sys.exit("BUG")
print("expected a copy, and nothing raised")

"""With autocast opened inside te.checkpoint, delayed scaling raises KeyError in backward."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
layer, x = te.Linear(32, 32), torch.randn(32, 32, device="cuda", requires_grad=True)


def block(x):
    with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
        return layer(x)


if workaround:
    with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
        y = te.checkpoint(layer, x)
else:
    y = te.checkpoint(block, x)
try:
    y.sum().backward()
except KeyError as error:
    if "global_fp8_buffer_pos_fwd_recompute" not in str(error):
        raise
    print(f"expected a backward pass, got {error!r}")
    sys.exit("BUG")
print("expected a backward pass, and nothing raised")

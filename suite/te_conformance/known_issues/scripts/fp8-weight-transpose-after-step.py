"""An FP8 parameter whose bytes were replaced has no transposed copy in the next backward pass."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
with te.fp8_model_init(recipe=recipe.DelayedScaling()):
    layer = te.Linear(32, 32)
with torch.no_grad():
    if workaround:
        layer.weight.copy_(torch.zeros(32, 32, device="cuda"))
    else:
        layer.weight._data.zero_()  # As Megatron's distributed optimizer does.
        layer.weight._reset_caches()
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    y = layer(torch.randn(32, 32, device="cuda", requires_grad=True))
try:
    y.sum().backward()
except RuntimeError as error:
    if "column" not in str(error):
        raise
    print(f"expected a backward pass, got {error!r}")
    sys.exit("BUG")
print("expected a backward pass, and nothing raised")

"""CPU offload puts back an FP8 parameter as its first call saw it, without the transposed copy
that its second call needs.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
with te.fp8_model_init(recipe=recipe.DelayedScaling()):
    layer = te.Linear(32, 32)
layer.weight.requires_grad_(False)
offloading, release = te.get_cpu_offload_context(True, 1, 2, offload_weights=False)
y = torch.randn(32, 32, device="cuda", requires_grad=workaround)
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    for _ in range(2):
        with offloading:
            y = layer(y)
        y = release(y)
try:
    y.sum().backward()
except RuntimeError as error:
    if "column" not in str(error):
        raise
    print(f"expected a backward pass, got {error!r}")
    sys.exit("BUG")
print("expected a backward pass, and nothing raised")

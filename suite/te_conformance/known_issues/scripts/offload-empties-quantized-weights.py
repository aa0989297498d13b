"""CPU offload takes the data out of a quantized weight that is still needed."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
with te.fp8_model_init(enabled=not workaround, recipe=recipe.DelayedScaling()):
    layer = te.Linear(32, 32)
offloading, release = te.get_cpu_offload_context(True, 1, 2, offload_weights=False)
y = torch.randn(32, 32, device="cuda", requires_grad=True)
try:
    with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
        for _ in range(2):
            with offloading:
                y = layer(y)
            y = release(y)
    y.sum().backward()
except RuntimeError as error:
    if "FP8 data" not in str(error):
        raise
    print(f"expected a forward and a backward pass, got {error!r}")
    sys.exit("BUG")
print("expected a forward and a backward pass, and nothing raised")

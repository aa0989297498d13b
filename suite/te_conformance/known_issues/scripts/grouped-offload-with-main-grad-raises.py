"""GroupedLinear's backward pass raises under CPU offload with fuse_wgrad_accumulation."""

import re
import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
layers = [te.GroupedLinear(1, 32, 32, fuse_wgrad_accumulation=not workaround) for _ in range(2)]
offloading, release = te.get_cpu_offload_context(True, 1, 2, offload_weights=False)
y = torch.randn(32, 32, device="cuda", requires_grad=True)
for layer in layers:
    layer.weight0.main_grad = torch.zeros_like(layer.weight0)
    with offloading, te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
        y = layer(y, [32])
    y = release(y)
try:
    y.sum().backward()
except (TypeError, AttributeError) as error:
    if not re.search("not iterable|requires_grad", str(error)):
        raise
    print(f"expected a backward pass, got {error!r}")
    sys.exit("BUG")
print("expected a backward pass, and nothing raised")

"""LayerNormMLP(checkpoint=True) cannot find main_grad when its saved tensors pass through hooks."""

import inspect
import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
if "checkpoint" not in inspect.signature(te.LayerNormMLP).parameters:
    print("this release has no checkpoint=True")
    sys.exit()
layer = te.LayerNormMLP(32, 32, checkpoint=not workaround, fuse_wgrad_accumulation=True)
for weight in (layer.fc1_weight, layer.fc2_weight):
    weight.main_grad = torch.zeros_like(weight)
y = te.checkpoint(
    layer, torch.randn(32, 32, device="cuda", requires_grad=True), use_reentrant=False
)
try:
    y.sum().backward()
except AttributeError as error:
    if "main_grad" not in str(error):
        raise
    print(f"expected a backward pass, got {error!r}")
    sys.exit("BUG")
print("expected a backward pass, and nothing raised")

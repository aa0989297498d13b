"""backward_dw() replaces a weight's gradient instead of adding to it."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
if not hasattr(te.Linear, "backward_dw"):
    print("this release has no delayed weight gradients")
    sys.exit()
layer = te.Linear(32, 32, bias=False, delay_wgrad_compute=True, fuse_wgrad_accumulation=workaround)
layer.weight.main_grad = torch.zeros_like(layer.weight)
for value in (1.0, 2.0):
    layer(torch.full((32, 32), value, device="cuda", requires_grad=True)).sum().backward()
    layer.backward_dw()
got = (layer.weight.main_grad if workaround else layer.weight.grad)[0, 0].item()
print(f"expected a gradient of 32 + 64 after two microbatches, got {got}")
sys.exit("BUG" if got != 96 else 0)

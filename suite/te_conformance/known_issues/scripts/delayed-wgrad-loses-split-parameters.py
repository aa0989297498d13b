"""backward_dw() stores the gradient of split parameters on a temporary tensor."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
if not hasattr(te.Linear, "backward_dw"):
    print("this release has no delayed weight gradients")
    sys.exit()
parts = None if workaround else ("query", "key")
layer = te.Linear(32, 64, bias=False, parameters_split=parts, delay_wgrad_compute=True)
layer(torch.ones(32, 32, device="cuda", requires_grad=True)).sum().backward()
layer.backward_dw()
gradient = (layer.weight if workaround else layer.query_weight).grad
got = None if gradient is None else gradient[0, 0].item()
print(f"expected a weight gradient of 32, got {got}")
sys.exit("BUG" if got != 32 else 0)

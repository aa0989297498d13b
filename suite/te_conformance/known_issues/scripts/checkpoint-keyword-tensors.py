"""A reentrant te.checkpoint gives no gradients to a block whose tensors all come by keyword."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
layer, x = te.Linear(32, 32), torch.randn(32, 32, device="cuda", requires_grad=True)
y = te.checkpoint(layer, x) if workaround else te.checkpoint(layer, inp=x)
(x + y).sum().backward()
missing = layer.weight.grad is None
print(f"expected a gradient for the weight, got {'none' if missing else 'one'}")
sys.exit("BUG" if missing else 0)

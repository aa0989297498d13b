"""GroupedLinear saves its input although its weights are frozen, and up to 2.4 so do te.ops."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
layer = te.Linear(128, 256) if workaround else te.GroupedLinear(1, 128, 256)
layer.requires_grad_(False)
x, saved = torch.randn(384, 128, device="cuda", requires_grad=True), []
with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
    y = layer(x) if workaround else layer(x, [384])
got = sum(t.nbytes for t in saved if t.numel() == x.numel())
print(f"expected no input to be saved for frozen weights, got {got} bytes")
sys.exit("BUG" if got else 0)

"""A graphed module's .grad aliases the graph's buffer, so accumulation loses the first
microbatch.
"""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
layer = te.Linear(32, 32, bias=False)
graphed = te.make_graphed_callables(
    layer, (torch.randn(32, 32, device="cuda", requires_grad=True),)
)
layer.weight.grad = torch.zeros_like(layer.weight) if workaround else None
for value in (1.0, 2.0):
    graphed(torch.full((32, 32), value, device="cuda", requires_grad=True)).sum().backward()
got = layer.weight.grad[0, 0].item()
print(f"expected a gradient of 32 + 64 after two microbatches, got {got}")
sys.exit("BUG" if got != 96 else 0)

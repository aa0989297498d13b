"""In a graph, backward_dw() delivers only the gradients that go to main_grad."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
if not hasattr(te.Linear, "backward_dw"):
    print("this release has no delayed weight gradients")
    sys.exit()
layer = te.Linear(32, 32, bias=False, delay_wgrad_compute=not workaround)
x = torch.ones(32, 32, device="cuda", requires_grad=True)
graphed = te.make_graphed_callables(
    layer, (torch.randn(32, 32, device="cuda", requires_grad=True),), allow_unused_input=True
)
layer.zero_grad()
graphed(x).sum().backward()
graphed.backward_dw()
got = None if layer.weight.grad is None else layer.weight.grad[0, 0].item()
print(f"expected a weight gradient of 32, got {got}")
sys.exit("BUG" if got != 32 else 0)

"""A graph whose only gradients go to main_grad is cut off from autograd, and its backward pass
never runs.
"""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
layer = te.Linear(32, 32, bias=False, fuse_wgrad_accumulation=True)
layer.weight.main_grad = torch.zeros_like(layer.weight)
x = torch.ones(32, 32, device="cuda", requires_grad=workaround)
try:
    graphed = te.make_graphed_callables(layer, (x,), allow_unused_input=True)
except RuntimeError as error:
    if "cannot be empty" not in str(error):
        raise
    print(f"expected a graph, got {error!r}")
    sys.exit("BUG")
attached = graphed(x).requires_grad
print(f"expected an output with requires_grad=True, got {attached}")
sys.exit(0 if attached else "BUG")

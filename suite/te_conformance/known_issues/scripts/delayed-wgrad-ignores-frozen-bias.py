"""backward_dw() gives a frozen bias a gradient, or raises."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
if not hasattr(te.Linear, "backward_dw"):
    print("this release has no delayed weight gradients")
    sys.exit()
layer = te.LayerNormMLP(32, 32, delay_wgrad_compute=True)
layer.fc2_bias.requires_grad_(workaround)
layer(torch.randn(32, 32, device="cuda", requires_grad=True)).sum().backward()
try:
    layer.backward_dw()
except AttributeError as error:
    if "no attribute 'to'" not in str(error):
        raise
    print(f"expected the weights' gradients, got {error!r}")
    sys.exit("BUG")
stray = not layer.fc2_bias.requires_grad and layer.fc2_bias.grad is not None
print(f"expected no gradient for a frozen bias, got {'one' if stray else 'none'}")
sys.exit("BUG" if stray else 0)

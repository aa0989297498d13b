"""Without FP8 in the backward pass, the bias of a frozen weight gets no gradient."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
layer = te.Linear(32, 32, params_dtype=torch.bfloat16)
layer.weight.requires_grad_(workaround)
layer(torch.randn(32, 32, dtype=torch.bfloat16, device="cuda", requires_grad=True)).sum().backward()
got = None if layer.bias.grad is None else layer.bias.grad[0].item()
print(f"expected a bias gradient of 32, got {got}")
sys.exit("BUG" if got != 32 else 0)

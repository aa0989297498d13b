"""A Linear whose input is another layer's FP8 output gives it no gradient."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
first, second = (te.Linear(64, 64, bias=False) for _ in range(2))
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    y = second(first(torch.randn(32, 64, device="cuda"), fp8_output=not workaround))
y.sum().backward()
got = first.weight.grad.count_nonzero().item()
print(f"expected a gradient for the first layer's weight, got {got} nonzeros")
sys.exit(0 if got else "BUG")

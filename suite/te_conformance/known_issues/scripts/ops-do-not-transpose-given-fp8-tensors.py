"""te.ops.Linear does not make the transposed copy of a gradient that arrives in FP8, and up to 2.2
of such an input.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
first, second = (te.Linear if workaround else te.ops.Linear)(64, 64), te.Linear(64, 64)
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    y = second(first(torch.randn(32, 64, device="cuda")), fp8_grad=True)
try:
    y.sum().backward()
except RuntimeError as error:
    print(f"expected a gradient for the first layer's weight, got {error!r}")
    sys.exit("BUG")
print("expected a gradient for the first layer's weight, got one")

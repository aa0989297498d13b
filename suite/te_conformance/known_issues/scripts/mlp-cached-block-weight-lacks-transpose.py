"""LayerNormMLP does not transpose a block-scaled weight that was cached without gradients, and
backward raises.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
layer, x = (
    te.LayerNormMLP(128, 128, params_dtype=torch.bfloat16),
    torch.randn(128, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True),
)
first = None if workaround else True
with torch.no_grad(), te.autocast(recipe=recipe.Float8BlockScaling()):
    layer(x, is_first_microbatch=first)
with te.autocast(recipe=recipe.Float8BlockScaling()):
    y = layer(x, is_first_microbatch=first)
try:
    y.sum().backward()
except RuntimeError as error:
    if "column" not in str(error):
        raise
    print(f"expected a backward pass, got {error!r}")
    sys.exit("BUG")
print("expected a backward pass, and nothing raised")

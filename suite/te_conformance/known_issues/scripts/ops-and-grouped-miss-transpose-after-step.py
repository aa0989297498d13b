"""te.ops.Linear and GroupedLinear do not remake an FP8 parameter's transposed copy in the
backward pass.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
with te.fp8_model_init(recipe=recipe.DelayedScaling()):
    layer = te.ops.Linear(32, 32)
if workaround:
    layer.weight.data.copy_(torch.zeros(32, 32, device="cuda"))
else:
    layer.weight._data.zero_()  # As Megatron's distributed optimizer does.
    layer.weight._reset_caches()
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    y = layer(torch.randn(32, 32, device="cuda", requires_grad=True))
try:
    y.backward(torch.ones_like(y))
except RuntimeError as error:
    if "column" not in str(error):
        raise
    print(f"expected a backward pass, got {error!r}")
    sys.exit("BUG")
print("expected a backward pass, and nothing raised")

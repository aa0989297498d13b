"""te.ops lose or misshape the column-wise copy when they reshape a quantized 3-D tensor, and
backward raises.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
ops = te.ops
model = ops.Sequential(
    ops.RMSNorm(128), ops.Linear(128, 128, bias=False), ops.GELU(), ops.Linear(128, 128, bias=False)
)
x = torch.randn(32, 2, 128, device="cuda", requires_grad=True)
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    y = model(x.flatten(0, 1) if workaround else x)
try:
    y.backward(torch.ones_like(y))
except RuntimeError as error:
    if "in function" not in str(error):
        raise
    print(f"expected a backward pass, got {error!r}")
    sys.exit("BUG")
print("expected a backward pass, and nothing raised")

"""te.ops lose or misshape the column-wise copy when they reshape a quantized tensor, and
backward raises.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch.fp8 import check_mxfp8_support

workaround = "--workaround" in sys.argv
ops = te.ops
parts = ops.RMSNorm(128), ops.Linear(128, 128, bias=False), ops.GELU()
model = (torch.nn if workaround else ops).Sequential(*parts, ops.Linear(128, 128, bias=False))
x = torch.randn(32, 2, 128, device="cuda", requires_grad=True)
with te.fp8_autocast(
    fp8_recipe=recipe.MXFP8BlockScaling() if check_mxfp8_support()[0] else recipe.DelayedScaling()
):
    y = model(x)
try:
    y.backward(torch.ones_like(y))
except RuntimeError as error:
    if "in function" not in str(error):
        raise
    print(f"expected a backward pass, got {error!r}")
    sys.exit("BUG")
print("expected a backward pass, and nothing raised")

"""The operation before a te.ops.Linear casts its input as the last pass needed it, so training
raises after validation.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
model, second = (te.ops.Sequential(te.ops.RMSNorm(128), te.ops.Linear(128, 128)) for _ in range(2))
x = torch.randn(128, 128, device="cuda", requires_grad=True)
with torch.no_grad(), te.fp8_autocast(fp8_recipe=recipe.MXFP8BlockScaling()):
    (second if workaround else model)(x)
try:
    with te.fp8_autocast(fp8_recipe=recipe.MXFP8BlockScaling()):
        model(x)
except RuntimeError as error:
    if "column-wise usage" not in str(error):
        raise
    print(f"expected a training pass after validation, got {error!r}")
    sys.exit("BUG")
print("expected a training pass after validation, and nothing raised")

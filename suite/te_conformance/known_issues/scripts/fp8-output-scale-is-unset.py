"""Under current scaling, a GEMM with FP8 output is given an uninitialised scale."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
layer, x = (
    te.Linear(32, 32, params_dtype=torch.bfloat16),
    torch.randn(32, 32, dtype=torch.bfloat16, device="cuda", requires_grad=True),
)
with te.fp8_autocast(
    fp8_recipe=recipe.DelayedScaling() if workaround else recipe.Float8CurrentScaling()
):
    y = layer(x, fp8_output=True).dequantize()
wanted = layer(x)
error = ((y - wanted).norm() / wanted.norm()).item()
print(f"expected an error of about 0.05 in the FP8 output, got {error:.2f}")
sys.exit(0 if error < 0.2 else "BUG")

"""te.ops fuse a Linear, its FP32 bias and an addition into one FP8 GEMM, which cuBLAS refuses."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
dtype = torch.bfloat16 if workaround else torch.float32
add = (
    te.ops.AddExtraInput(in_place=True) if hasattr(te.ops, "AddExtraInput") else te.ops.AddInPlace()
)
model = te.ops.Sequential(te.ops.Linear(32, 32, dtype=dtype), add)
x = torch.randn(32, 32, dtype=dtype, device="cuda")
try:
    with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
        model(x, x.clone())
except RuntimeError as error:
    if "cuBLAS" not in str(error):
        raise
    print(f"expected an output, got {error!r}")
    sys.exit("BUG")
print("expected an output, and nothing raised")

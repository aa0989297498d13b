"""Fp8Padding pads each expert's tokens to 16 under NVFP4, whose GEMMs need more."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
if not hasattr(recipe, "NVFP4BlockScaling"):
    print("this release has no NVFP4")
    sys.exit()
pad = te.Fp8Padding(2, align_size=128) if workaround else te.Fp8Padding(2)
experts = te.GroupedLinear(2, 128, 128, params_dtype=torch.bfloat16)
with te.fp8_autocast(fp8_recipe=recipe.NVFP4BlockScaling()):
    y = experts(
        *pad(torch.randn(64, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True), [5, 59])
    )
try:
    y.sum().backward()
except RuntimeError as error:
    if "cuBLAS" not in str(error):
        raise
    print(f"expected a backward pass, got {error!r}")
    sys.exit("BUG")
print("expected a backward pass, and nothing raised")

"""size() of an NVFP4 tensor that has only its column-wise copy is that of a matrix, whatever
its shape.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
if not hasattr(recipe, "NVFP4BlockScaling"):
    print("expected no such bug in a TE this old")
    sys.exit(0)
x = torch.randn(64, 4, 128, device="cuda", dtype=torch.bfloat16)
cast = te.tensor.nvfp4_tensor.NVFP4Quantizer()(x)
before = cast.size()
cast.update_usage(rowwise_usage=False)
got = before if workaround else cast.size()
print(f"expected {x.size()}, got {got}")
sys.exit("BUG" if got != x.size() else 0)

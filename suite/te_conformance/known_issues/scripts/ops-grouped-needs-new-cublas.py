"""te.ops.GroupedLinear picks a grouped GEMM without asking for cuBLAS's version, and raises on
an older one.
"""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
if workaround:
    layer, sizes = (
        te.GroupedLinear(2, 128, 128, bias=False, params_dtype=torch.bfloat16),
        [128, 128],
    )
else:
    layer = te.ops.GroupedLinear(2, 128, 128, bias=False, dtype=torch.bfloat16)
    sizes = torch.tensor([128, 128], device="cuda")
try:
    layer(torch.randn(256, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True), sizes)
except RuntimeError as error:
    if "requires cuBLAS" not in str(error):
        raise
    print(f"expected an output, got {error!r}")
    sys.exit("BUG")
print("expected an output, and nothing raised")

"""te.ops.GroupedLinear asks for fast accumulation under block scaling, which cuBLAS refuses on
Hopper.
"""

import re
import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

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
    with te.autocast(recipe=recipe.Float8BlockScaling()):
        layer(torch.randn(256, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True), sizes)
except NotImplementedError as error:
    print(f"this release refuses the recipe: {error!r}")
    sys.exit()
except RuntimeError as error:
    if not re.search("cuBLAS GEMM algorithm|cuBLAS Error", str(error)):
        raise
    print(f"expected an output, got {error!r}")
    sys.exit("BUG")
print("expected an output, and nothing raised")

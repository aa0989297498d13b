"""FusedAdam takes a block-scaled parameter for a BF16 one, and gives its kernel a tensor without
data.
"""

import re
import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch.fp8 import check_mxfp8_support

workaround = "--workaround" in sys.argv
with te.fp8_model_init(
    recipe=recipe.MXFP8BlockScaling() if check_mxfp8_support()[0] else recipe.Float8BlockScaling()
):
    layer = te.Linear(
        128, 128, bias=False, init_method=torch.nn.init.ones_, params_dtype=torch.bfloat16
    )
updated = layer.weight.detach().float() if workaround else layer.weight
updated.grad = torch.ones(128, 128, dtype=updated.dtype, device="cuda")
try:
    te.optimizers.FusedAdam([updated], lr=0.5, master_weights=not workaround).step()
    if workaround:
        layer.weight.data.copy_(updated)
    got = layer.weight.float()[0, 0].item()
except RuntimeError as error:
    if not re.search("data|CUDA", str(error)):
        raise
    print(f"expected a step, got {error!r}")
    sys.exit("BUG")
print(f"expected the weight to move from 1 to 0.5, got {got}")
sys.exit("BUG" if abs(got - 0.5) > 0.1 else 0)

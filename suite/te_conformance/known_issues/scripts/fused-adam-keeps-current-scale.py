"""FusedAdam casts into a parameter of current scaling as under delayed scaling, and never finds
a new scale.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
if not hasattr(recipe, "Float8CurrentScaling"):
    print("this release has no current scaling")
    sys.exit()
with te.fp8_model_init(recipe=recipe.Float8CurrentScaling()):
    layer = te.Linear(
        32, 32, bias=False, init_method=torch.nn.init.ones_, params_dtype=torch.bfloat16
    )
updated = layer.weight.detach().float() if workaround else layer.weight
updated.grad = -torch.ones(32, 32, dtype=updated.dtype, device="cuda")
te.optimizers.FusedAdam([updated], lr=999, master_weights=not workaround).step()
if workaround:
    layer.weight.data.copy_(updated)
got = layer.weight.float()[0, 0].item()
print(f"expected the weight to move from 1 to 1000, got {got:.0f}")
sys.exit(0 if 900 < got < 1100 else "BUG")

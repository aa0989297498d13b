"""FusedAdam rewrites an FP8 parameter but not its transposed copy, so input gradients use the
initial weight.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
with te.fp8_model_init(recipe=recipe.DelayedScaling()):
    layer = te.Linear(
        32, 32, bias=False, init_method=torch.nn.init.ones_, params_dtype=torch.bfloat16
    )
updated = layer.weight.detach().float() if workaround else layer.weight
updated.grad = torch.ones(32, 32, dtype=updated.dtype, device="cuda")
te.optimizers.FusedAdam([updated], lr=0.5, master_weights=not workaround).step()
if workaround:
    layer.weight.data.copy_(updated)
x = torch.randn(32, 32, dtype=torch.bfloat16, device="cuda", requires_grad=True)
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    y = layer(x)
got = torch.autograd.grad(y.sum(), x)[0][0, 0].item()
print(f"expected an input gradient of 16 once the weight is 0.5, got {got}")
sys.exit("BUG" if got > 24 else 0)

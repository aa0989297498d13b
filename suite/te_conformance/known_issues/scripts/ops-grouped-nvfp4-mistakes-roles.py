"""Under NVFP4, te.ops.GroupedLinear casts some weights as inputs, with a Hadamard transform that
nothing undoes.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
if not hasattr(te.ops, "GroupedLinear"):
    print("this release has no te.ops.GroupedLinear")
    sys.exit()
if workaround:
    layer, sizes = (
        te.GroupedLinear(2, 128, 128, bias=False, params_dtype=torch.bfloat16),
        [128, 128],
    )
else:
    layer = te.ops.GroupedLinear(2, 128, 128, bias=False, dtype=torch.bfloat16)
    sizes = torch.tensor([128, 128], device="cuda")
x = torch.randn(256, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True)
with te.autocast(recipe=recipe.NVFP4BlockScaling()):
    y = layer(x, sizes)
y.backward(dy := torch.randn_like(y))
wanted = torch.cat([dy[:128] @ layer.weight0, dy[128:] @ layer.weight1])
error = ((x.grad - wanted).norm() / wanted.norm()).item()
print(f"expected an error of about 0.2 in the input's gradient, got {error:.2f}")
sys.exit("BUG" if error > 0.5 else 0)

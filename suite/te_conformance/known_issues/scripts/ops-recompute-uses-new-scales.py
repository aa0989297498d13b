"""te.ops do not keep their delayed scales for recompute, so the second pass differs from the
first.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
layer, x, outputs = (
    te.ops.Linear(32, 32, bias=False),
    torch.randn(32, 32, device="cuda", requires_grad=True),
    [],
)


def block(x):
    with te.fp8_autocast(
        fp8_recipe=getattr(recipe, "Float8CurrentScaling", recipe.MXFP8BlockScaling)()
        if workaround
        else recipe.DelayedScaling()
    ):
        outputs.append(layer(x))
    return outputs[-1]


y = te.checkpoint(torch.enable_grad()(block), x)
y.backward(torch.ones_like(y))
differing = (outputs[0] != outputs[1]).sum().item()
print(f"expected the second pass to equal the first, got {differing} elements that differ")
sys.exit("BUG" if differing else 0)

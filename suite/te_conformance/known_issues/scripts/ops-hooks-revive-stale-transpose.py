"""A saved-tensor hook revives the stale transposed copy of an FP8 parameter, so te.ops compute
wrong input gradients.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
with te.fp8_model_init(recipe=recipe.Float8CurrentScaling()):
    layer = te.ops.Linear(32, 32, bias=False)
layer.weight._data.zero_()  # As an optimizer does that writes FP8 bytes.
layer.weight._reset_caches()
if workaround:
    layer.weight.update_usage(rowwise_usage=True, columnwise_usage=True)
x = torch.randn(32, 32, device="cuda", requires_grad=True)
with (
    torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t),
    te.fp8_autocast(fp8_recipe=recipe.Float8CurrentScaling()),
):
    y = layer(x)
try:
    y.backward(torch.ones_like(y))
except RuntimeError as error:
    print(f"this release raises instead: {error!r}")
    sys.exit()
got = x.grad.abs().max().item()
print(f"expected no input gradient through a weight of zeros, got up to {got:.2f}")
sys.exit("BUG" if got != 0 else 0)

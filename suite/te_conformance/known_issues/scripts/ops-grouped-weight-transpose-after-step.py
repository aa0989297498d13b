"""te.ops.GroupedLinear does not remake the transposed copy of an FP8 parameter whose bytes were
replaced.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
if not hasattr(te.ops, "GroupedLinear"):
    print("this release has no te.ops.GroupedLinear")
    sys.exit()
with te.quantized_model_init(recipe=recipe.DelayedScaling()):
    layer = te.ops.GroupedLinear(2, 128, 128, bias=False, dtype=torch.bfloat16)
layer.weight0._reset_caches()  # As an optimizer does that writes FP8 bytes.
if workaround:
    layer.weight0.update_usage(rowwise_usage=True, columnwise_usage=True)
with te.autocast(recipe=recipe.DelayedScaling()):
    y = layer(
        torch.randn(256, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True),
        torch.tensor([128, 128], device="cuda"),
    )
try:
    y.backward(torch.ones_like(y))
except RuntimeError as error:
    if "column" not in str(error):
        raise
    print(f"expected a backward pass, got {error!r}")
    sys.exit("BUG")
print("expected a backward pass, and nothing raised")

"""FP8 state or a weight cache first made under torch.inference_mode() raises in later training."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
layer, x = te.Linear(32, 32), torch.randn(32, 32, device="cuda", requires_grad=True)
with (
    torch.no_grad() if workaround else torch.inference_mode(),
    te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()),
):
    layer(x)
try:
    with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
        y = te.checkpoint(layer, x)
    y.sum().backward()
except RuntimeError as error:
    if "nference tensor" not in str(error):
        raise
    print(f"expected a training step, got {error!r}")
    sys.exit("BUG")
print("expected a training step, and nothing raised")

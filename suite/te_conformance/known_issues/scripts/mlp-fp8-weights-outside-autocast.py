"""Outside autocast, LayerNormMLP calls a method that FP8 parameters no longer have."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
with te.fp8_model_init(recipe=recipe.DelayedScaling()):
    layer = te.LayerNormMLP(32, 32)
second = te.LayerNormMLP(32, 32)
second.load_state_dict({name: p.float() for name, p in layer.named_parameters()}, strict=False)
try:
    with torch.no_grad():
        (second if workaround else layer)(torch.randn(32, 32, device="cuda", requires_grad=True))
except AttributeError as error:
    if "from_float8" not in str(error):
        raise
    print(f"expected an output, got {error!r}")
    sys.exit("BUG")
print("expected an output, and nothing raised")

"""FP8 parameters made under no_grad still get a transposed copy, so they save no memory."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
with torch.no_grad(), te.fp8_model_init(recipe=recipe.DelayedScaling()):
    layer = te.Linear(32, 32)
if workaround:
    layer.weight.update_usage(rowwise_usage=True, columnwise_usage=False)
stored = [t for t in (layer.weight._data, layer.weight._transpose) if t is not None]
print(f"expected 1024 bytes for the weight, got {sum(t.nbytes for t in stored)}")
sys.exit("BUG" if len(stored) > 1 else 0)

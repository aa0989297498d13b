"""In a deep copy, an FP8 parameter's quantizer no longer shares the module's scale and amax."""

import copy
import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
with te.quantized_model_init(recipe=recipe.DelayedScaling()):
    layer, second = te.Linear(32, 32), te.Linear(32, 32)
second = second if workaround else copy.deepcopy(layer)
for _ in range(2):
    second.weight.data.copy_(torch.full((32, 32), 1000.0, device="cuda"))
    with te.autocast(recipe=recipe.DelayedScaling()):
        second(torch.randn(32, 32, device="cuda", requires_grad=True))
got = second.weight.float().max().item()
print(f"expected the weight's scale to follow it to 1000, got a weight of {got:.0f}")
sys.exit("BUG" if got < 900 else 0)

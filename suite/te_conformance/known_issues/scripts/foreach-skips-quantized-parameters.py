"""Torch's foreach operations leave a quantized parameter as it was."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
with te.fp8_model_init(recipe=recipe.DelayedScaling()):
    weight = te.Linear(32, 32, init_method=torch.nn.init.ones_).weight.detach()
if workaround:
    weight.mul_(2)
else:
    torch._foreach_mul_([weight], 2)
got = weight.float()[0, 0].item()
print(f"expected a weight of 2, got {got:.0f}")
sys.exit("BUG" if got < 1.5 else 0)

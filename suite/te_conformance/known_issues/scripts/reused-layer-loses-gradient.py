"""A layer that runs twice in the first microbatch loses the weight gradient of its second call."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
options = {"params_dtype": torch.bfloat16, "fuse_wgrad_accumulation": True}
layer = te.Linear(32, 32, bias=False, **options)
layer.weight.main_grad = torch.zeros_like(layer.weight)
x = torch.ones(32, 32, device="cuda", dtype=torch.bfloat16, requires_grad=True)
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    y = sum(layer(x, is_first_microbatch=None if workaround else first) for first in (True, False))
y.sum().backward()
got = layer.weight.main_grad[0, 0].item()
print(f"expected a gradient of 64 from two calls, got {got:.0f}")
sys.exit("BUG" if got < 48 else 0)

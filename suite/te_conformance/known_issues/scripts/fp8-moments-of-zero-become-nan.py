"""An FP8 moment that is all zeros gets an infinite scale and turns into NaN, and then so does
the weight.
"""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
weight = torch.nn.Parameter(torch.ones(128, dtype=torch.bfloat16, device="cuda"))
dtype = torch.float16 if workaround else torch.uint8
adam = te.optimizers.FusedAdam([weight], master_weights=True, exp_avg_dtype=dtype)
for _ in range(2):
    weight.grad = torch.zeros_like(weight)
    adam.step()
print(f"expected a weight of 1 after two gradients of zero, got {weight[0].item()}")
sys.exit("BUG" if weight.isnan().any() else 0)

"""FusedSGD leaves BF16 parameters as they are, without a word."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
weight = torch.nn.Parameter(torch.ones(8, dtype=torch.bfloat16, device="cuda"))
weight.grad = torch.ones_like(weight)
(torch.optim.SGD if workaround else te.optimizers.FusedSGD)([weight], lr=0.5).step()
print(f"expected the weight to move from 1 to 0.5, got {weight[0].item()}")
sys.exit("BUG" if weight[0].item() != 0.5 else 0)

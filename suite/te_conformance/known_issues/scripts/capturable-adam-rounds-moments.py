"""Capturable FusedAdam rounds its FP32 moments to the parameters' dtype, so the second moment
stops decaying.
"""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
weight = torch.nn.Parameter(torch.ones(8, dtype=torch.bfloat16, device="cuda"))
weight.grad = torch.ones_like(weight)
adam = te.optimizers.FusedAdam([weight], capturable=True, master_weights=workaround)
adam.step()
got = adam.state[weight]["exp_avg"][0].item()
print(f"expected a first moment of 0.100000, got {got:.6f}")
sys.exit("BUG" if abs(got - 0.1) > 1e-5 else 0)

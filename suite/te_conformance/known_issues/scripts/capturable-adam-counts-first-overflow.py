"""If the first step overflows, capturable FusedAdam counts it in every group but the first."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
weights = [torch.nn.Parameter(torch.ones(8, device="cuda")) for _ in range(2)]
adam = te.optimizers.FusedAdam([{"params": [weight]} for weight in weights], capturable=True)
scaler = torch.amp.GradScaler("cuda", init_scale=1.0 if workaround else 2.0**127)
for _ in range(2):
    adam.zero_grad()
    scaler.scale(2 * sum(weights).sum()).backward()
    scaler.step(adam)
    scaler.update()
steps = [int(group["step"]) for group in adam.param_groups]
print(f"expected both groups to count the same steps, got {steps}")
sys.exit("BUG" if steps[0] != steps[1] else 0)

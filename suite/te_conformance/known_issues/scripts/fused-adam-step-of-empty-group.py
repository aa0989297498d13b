"""FusedAdam counts no steps for an empty group, so a resumed rank restarts its bias correction."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
weight = torch.nn.Parameter(torch.ones(8, device="cuda"))
weight.grad = torch.ones_like(weight)
adam = te.optimizers.FusedAdam([{"params": [weight]}, {"params": []}])
for _ in range(3):
    adam.step()
adam.load_state_dict(adam.state_dict())
if workaround:
    for group in adam.param_groups:
        group["step"] = 3
steps = [group.get("step") for group in adam.param_groups]
print(f"expected both groups to have counted 3 steps, got {steps}")
sys.exit("BUG" if steps != [3, 3] else 0)

"""When a group's last parameter gets its first gradient late, FusedSGD restarts the momentum of
all.
"""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
early, late = (torch.nn.Parameter(torch.zeros(8, device="cuda")) for _ in range(2))
sgd = te.optimizers.FusedSGD([early, late], lr=1, momentum=0.5)
early.grad, late.grad = torch.ones_like(early), torch.zeros_like(late) if workaround else None
sgd.step()
late.grad = torch.ones_like(late)
sgd.step()
got = sgd.state[early]["momentum_buffer"][0].item()
print(f"expected a momentum of 1.5 after two gradients of 1, got {got}")
sys.exit("BUG" if got != 1.5 else 0)

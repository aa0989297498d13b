"""Finds the layer and the step behind a loss spike in a job that Accelerate trains in FP8.

It needs accelerate, Transformer Engine and one GPU.
"""

import torch
from accelerate import Accelerator
from accelerate.utils import TERecipeKwargs
from torch import nn

from te_conformance.audit import Watch

torch.manual_seed(0)
accelerator = Accelerator(mixed_precision="fp8", kwargs_handlers=[TERecipeKwargs()])
model = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 32))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

with Watch(model) as watch:  # After `prepare`, which replaces the layers with TE's.
    for step in range(8):
        x = torch.randn(64, 32, device=accelerator.device)
        x[0] *= 1000 if step == 5 else 1  # One bad sample.
        accelerator.backward(model(x).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        watch.step()

# The cause comes first: a spike spreads to later layers, and then back through the gradients.
found = [(name, finding) for name, layer in watch.layers.items() for finding in layer.findings]
for name, finding in sorted(found, key=lambda f: (f[1].step, "gradient" in f[1].operand)):
    print(f"{name}: {finding}")

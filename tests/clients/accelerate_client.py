"""Accelerate trains in FP8 with its defaults, and then evaluates and saves.

    python tests/clients/accelerate_client.py STEPS

It needs accelerate, TE and one GPU, and nothing of the suite.
"""

import sys
import tempfile

import torch
from accelerate import Accelerator
from accelerate.utils import TERecipeKwargs
from torch import nn


def main(steps):
    accelerator = Accelerator(mixed_precision="fp8", kwargs_handlers=[TERecipeKwargs()])
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 32))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    x = torch.randn(16, 32, device=accelerator.device)
    for _ in range(steps):
        accelerator.backward(model(x).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        model.eval()(x)
    with tempfile.TemporaryDirectory() as folder:
        accelerator.save_state(folder)


if __name__ == "__main__":
    main(int(sys.argv[1]))

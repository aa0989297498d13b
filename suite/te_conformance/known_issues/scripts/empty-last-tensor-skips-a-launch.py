"""When the last tensor of a list is empty, the multi-tensor kernels skip the tensors before it."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
weights = [torch.nn.Parameter(torch.ones(size, device="cuda")) for size in (8, 0)]
for weight in weights:
    weight.grad = torch.ones_like(weight)
te.optimizers.FusedAdam([w for w in weights if w.numel() or not workaround], lr=0.5).step()
got = weights[0][0].item()
print(f"expected the first weight to move from 1 to 0.5, got {got:.2f}")
sys.exit("BUG" if got == 1 else 0)

"""A tensor-parallel LayerNormMLP adds its second bias on every rank, and again after the
reduction.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist

store = f"file://{tempfile.mkstemp()[1]}"
rank = int(os.fork() == 0)  # Two ranks share the GPU. Importing TE may start CUDA.
import transformer_engine.pytorch as te

dist.init_process_group("gloo", store, rank=rank, world_size=2)
world, workaround = dist.group.WORLD, "--workaround" in sys.argv
layer = te.LayerNormMLP(
    32, 64, bias=not workaround, set_parallel_mode=True, tp_group=world, tp_size=2
)
torch.nn.init.zeros_(layer.fc2_weight)
torch.nn.init.ones_(layer.fc2_bias)
wanted, got = (
    int(not workaround),
    layer(torch.randn(32, 32, device="cuda", requires_grad=True))[0, 0].item(),
)
print(f"expected only the second bias, {wanted}, through a weight of zeros, got {got}")
sys.exit("BUG" if got != wanted else 0)

"""LayerNormMLP swaps its two gradient quantizers, so the gathered gradient has one scale a rank."""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from transformer_engine.common import recipe

store = f"file://{tempfile.mkstemp()[1]}"
rank = int(os.fork() == 0)  # Two ranks share the GPU. Importing TE may start CUDA.
import transformer_engine.pytorch as te

dist.init_process_group("gloo", store, rank=rank, world_size=2)
world, workaround = dist.group.WORLD, "--workaround" in sys.argv
if not hasattr(recipe, "Float8CurrentScaling"):
    print("this release has no current scaling")
    sys.exit()
sharded = {"sequence_parallel": True, "tp_group": world, "tp_size": 2}
if workaround:
    first = te.LayerNormLinear(32, 64, parallel_mode="column", **sharded)
    layer = torch.nn.Sequential(
        first, torch.nn.GELU(), te.Linear(64, 32, parallel_mode="row", **sharded)
    )
else:
    layer = te.LayerNormMLP(32, 64, set_parallel_mode=True, **sharded)
x = torch.randn(32, 32, device="cuda", requires_grad=True)
with te.fp8_autocast(fp8_recipe=recipe.Float8CurrentScaling()):
    y = layer(x)
y.backward(torch.full_like(y, 1.0 if rank else 1e-6))
got = x.grad.abs().max().item()
print(f"expected tiny gradients on rank 0, got up to {got:.1e} on rank {rank}")
sys.exit("BUG" if not rank and got > 1e-5 else 0)

"""Under sequence parallelism, the backward pass casts the input again, with the next step's
scale.
"""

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
kind = te.LayerNormLinear if workaround else te.Linear
layer = kind(
    32, 64, bias=False, parallel_mode="column", sequence_parallel=True, tp_group=world, tp_size=2
)
layer.weight.data.copy_(torch.eye(32))
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    y = layer(torch.randn(16, 32, device="cuda", requires_grad=True))
y.backward(torch.eye(32, device="cuda"))  # With these identities, each pass shows its input.
differing = (layer.weight.grad != y).sum().item()
print(f"expected both passes to use one cast, got {differing} elements that differ")
sys.exit("BUG" if differing else 0)

"""Two recipes that differ only in reduce_amax share one buffer, and the later one decides for
both.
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
own = [dist.new_group([0]), dist.new_group([1])][rank]
first, second = te.Linear(32, 32), te.Linear(32, 32)
with te.fp8_autocast(
    fp8_recipe=recipe.DelayedScaling(reduce_amax=False), fp8_group=own if workaround else world
):
    y = first(torch.randn(32, 32, device="cuda", requires_grad=True))
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling(), fp8_group=world):
    z = second(torch.randn(32, 32, device="cuda", requires_grad=True))
((1 + rank) * (y + z)).sum().backward()
wanted, got = 57344 / (1 + rank), first.fp8_meta["scaling_bwd"].scale[0].item()
print(f"expected rank {rank} to keep its own gradient scale of {wanted}, got {got}")
sys.exit("BUG" if got != wanted else 0)

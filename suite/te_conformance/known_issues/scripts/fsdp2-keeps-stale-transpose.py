"""FSDP2 gathers new bytes into an FP8 parameter but keeps its old transposed copy, so input
gradients use an old weight.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformer_engine.common import recipe

store = f"file://{tempfile.mkstemp()[1]}"
rank = int(os.fork() == 0)  # Two ranks share the GPU. Importing TE may start CUDA.
import transformer_engine.pytorch as te

dist.init_process_group("gloo", store, rank=rank, world_size=2)
world, workaround = dist.group.WORLD, "--workaround" in sys.argv
with te.fp8_model_init(recipe=recipe.Float8CurrentScaling()):
    layer = te.Linear(32, 64, bias=False, init_method=torch.nn.init.ones_)
if not hasattr(layer.weight, "fsdp_pre_all_gather"):
    print("this release has no FP8 parameters under FSDP2")
    sys.exit()
fully_shard(layer, mesh=dist.DeviceMesh.from_group(world, "cuda"), reshard_after_forward=workaround)
x = torch.randn(32, 32, device="cuda", requires_grad=True)
with torch.no_grad(), te.fp8_autocast(fp8_recipe=recipe.Float8CurrentScaling()):
    layer(x)
    layer.reshard()
    layer.weight.to_local().copy_(torch.full((32, 32), -1.0, device="cuda"))
with te.fp8_autocast(fp8_recipe=recipe.Float8CurrentScaling()):
    y = layer(x)
y.sum().backward()
got = x.grad[0, 0].item()
print(f"expected an input gradient of -64 once the weight is -1, got {got:.0f}")
sys.exit("BUG" if got > 0 else 0)

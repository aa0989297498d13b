"""Weights copied into FSDP2's quantized shards before the first pass get one scale a rank, and
are gathered as if they shared one.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformer_engine.common import recipe

store = f"file://{tempfile.mkstemp()[1]}"
rank = int(os.fork() == 0)  # Two ranks share the GPU. Importing TE may start CUDA.
import transformer_engine.pytorch as te

dist.init_process_group("gloo", store, rank=rank, world_size=2)
world, workaround = dist.group.WORLD, "--workaround" in sys.argv
with te.fp8_model_init(recipe=recipe.Float8CurrentScaling()):
    layer = te.Linear(32, 64, bias=False)
if not hasattr(layer.weight, "fsdp_pre_all_gather"):
    print("this release has no FP8 parameters under FSDP2")
    sys.exit()
fully_shard(layer, mesh=dist.DeviceMesh.from_group(world, "cuda"))
if workaround:
    layer.unshard()
    layer.reshard()
with torch.no_grad(), te.fp8_autocast(fp8_recipe=recipe.Float8CurrentScaling()):
    shard = torch.full((32, 32), 1.0 + rank, device="cuda")
    layer.weight.copy_(DTensor.from_local(shard, layer.weight.device_mesh, layer.weight.placements))
    got = [round(y) for y in layer(torch.eye(32, device="cuda"))[0, ::32].tolist()]
print(f"expected the two shards' values, [1, 2], got {got}")
sys.exit("BUG" if got != [1, 2] else 0)

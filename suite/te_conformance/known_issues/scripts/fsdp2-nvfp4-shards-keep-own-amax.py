"""FSDP2's NVFP4 shards are cast with one amax a rank, and gathered as if they shared one."""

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
if not hasattr(te.NVFP4Tensor, "fsdp_pre_all_gather"):
    print("this release has no NVFP4 parameters under FSDP2")
    sys.exit()
with te.quantized_model_init(enabled=not workaround, recipe=recipe.NVFP4BlockScaling()):
    layer = te.Linear(128, 256, bias=False, device="meta", params_dtype=torch.bfloat16)
fully_shard(layer, mesh=dist.DeviceMesh.from_group(world, "cuda")).reset_parameters()
x = torch.eye(128, dtype=torch.bfloat16, device="cuda")
with torch.no_grad(), te.autocast(recipe=recipe.NVFP4BlockScaling()):
    layer(x)
    layer.reshard()
    layer.weight.to_local().copy_(torch.full_like(x, 1.0 + rank))
    got = [round(y) for y in layer(x)[0, ::128].tolist()]
print(f"expected the two shards' values, [1, 2], got {got}")
sys.exit("BUG" if got != [1, 2] else 0)

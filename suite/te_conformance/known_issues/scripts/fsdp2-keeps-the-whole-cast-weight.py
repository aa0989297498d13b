"""Under FSDP2, a layer saves the cast of its whole weight for the backward pass, so resharding
frees little.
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
workaround = "--workaround" in sys.argv
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
layer = te.Linear(128, 256, params_dtype=torch.bfloat16)
fully_shard(layer, mesh=mesh, reshard_after_forward=True)
x = torch.randn(384, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
saved = []
hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()), hooks:
    y = te.checkpoint(layer, x) if workaround else layer(x)
got = sum(t.dtype == torch.uint8 and t.numel() == 128 * 256 for t in saved)
print(f"expected no cast of the whole weight to be saved, got {got}")
sys.exit("BUG" if got else 0)

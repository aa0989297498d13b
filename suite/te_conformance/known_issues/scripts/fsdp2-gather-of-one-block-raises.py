"""A shard of one block hands FSDP2 a scale with the stride of its padding, and the all-gather
raises.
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
if not hasattr(te.Float8BlockwiseQTensor, "fsdp_pre_all_gather"):
    print("this release has no block-scaled parameters under FSDP2")
    sys.exit()
with te.quantized_model_init(enabled=not workaround, recipe=recipe.Float8BlockScaling()):
    layer = te.Linear(128, 256, device="meta", params_dtype=torch.bfloat16)
fully_shard(layer, mesh=dist.DeviceMesh.from_group(world, "cuda")).reset_parameters()
try:
    with te.autocast(recipe=recipe.Float8BlockScaling()):
        layer(torch.randn(128, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True))
except RuntimeError as error:
    if "must be 1 to view" not in str(error):
        raise
    print(f"expected an output, got {error!r}")
    sys.exit("BUG")
print("expected an output, and nothing raised")

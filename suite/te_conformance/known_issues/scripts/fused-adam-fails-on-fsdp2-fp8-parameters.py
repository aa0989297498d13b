"""FusedAdam raises on FSDP2's quantized parameters, and in 2.15 finds no new scale for them
under current scaling.
"""

import re
import sys

import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from torch.distributed.fsdp import fully_shard
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
with te.fp8_model_init(recipe=recipe.Float8CurrentScaling()):
    layer = te.Linear(
        32, 32, bias=False, init_method=torch.nn.init.ones_, params_dtype=torch.bfloat16
    )
if not hasattr(layer.weight, "fsdp_pre_all_gather"):
    print("this release has no FP8 parameters under FSDP2")
    sys.exit()
fully_shard(layer, mesh=dist.DeviceMesh.from_group(dist.group.WORLD, "cuda"))
with te.fp8_autocast(fp8_recipe=recipe.Float8CurrentScaling()):
    y = layer(-torch.eye(32, dtype=torch.bfloat16, device="cuda"))
y.sum().backward()
try:
    adam = te.optimizers.FusedAdam([layer.weight], lr=999, master_weights=True)
    (torch.optim.SGD([layer.weight], lr=999) if workaround else adam).step()
except (AssertionError, RuntimeError) as error:
    if not re.search("^$|DTensor", str(error)):
        raise
    print(f"expected a step, got {error!r}")
    sys.exit("BUG")
got = layer.weight.to_local().float()[0, 0].item()
print(f"expected the weight to move from 1 to 1000, got {got:.0f}")
sys.exit(0 if 900 < got < 1100 else "BUG")

"""The cast of master weights to NVFP4 writes its scales as if their rows were not padded."""

import sys

import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch.tensor import utils

workaround = "--workaround" in sys.argv
if not hasattr(utils, "quantize_master_weights"):
    print("this release has no cast of master weights to NVFP4")
    sys.exit()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
width = 192 if workaround else 160
with te.quantized_model_init(recipe=recipe.NVFP4BlockScaling()):
    layer = te.Linear(width, 96, params_dtype=torch.bfloat16)
master = torch.randn(96, width, device="cuda") * torch.logspace(0, 1, 96, device="cuda")[:, None]
utils.quantize_master_weights([layer.weight], [master.flatten()], [0], None)
error = ((layer.weight.float() - master).norm() / master.norm()).item()
print(f"expected an error of about 0.1 in the weight, got {error:.2f}")
sys.exit(0 if error < 0.2 else "BUG")

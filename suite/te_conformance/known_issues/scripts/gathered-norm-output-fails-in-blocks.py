"""Under block scaling and sequence parallelism, return_layernorm_output_gathered raises."""

import os
import re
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
if not hasattr(recipe, "Float8BlockScaling"):
    print("this release has no block scaling")
    sys.exit()
sharded = {"parallel_mode": "column", "sequence_parallel": True, "tp_group": world, "tp_size": 2}
returned = {"return_layernorm_output": True, "return_layernorm_output_gathered": not workaround}
layer = te.LayerNormLinear(128, 256, **sharded, **returned)
try:
    for _ in range(2):
        with te.fp8_autocast(fp8_recipe=recipe.Float8BlockScaling()):
            y, _ = layer(torch.randn(128, 128, device="cuda", requires_grad=True))
        y.sum().backward()
except (AssertionError, RuntimeError) as error:
    if not re.search("^$|compact data format", str(error)):
        raise
    print(f"expected two steps, got {error!r}")
    sys.exit("BUG")
print("expected two steps, and nothing raised")

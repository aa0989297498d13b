"""When a rank's tokens do not fill blocks of 128, the gathered input has misplaced scales, and
from 2.8 the layer raises.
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
layer = te.Linear(
    128, 256, parallel_mode="column", sequence_parallel=True, tp_group=world, tp_size=2
)
tokens = 128 if workaround else 96
x = torch.full((tokens // 2, 2, 128), 16.0**rank, device="cuda", requires_grad=True)
try:
    with te.fp8_autocast(fp8_recipe=recipe.Float8BlockScaling()):
        y = layer(x)
    y.sum().backward()
except AssertionError as error:
    if "requires quantizable tensor" not in str(error):
        raise
    print(f"expected a forward and a backward pass, got {error!r}")
    sys.exit("BUG")
got = layer.weight.grad[0, 0].item()
print(f"expected a weight gradient of {17 * tokens}, got {got}")
sys.exit("BUG" if got != 17 * tokens else 0)

"""A row-parallel LayerNormLinear normalizes each rank's features by themselves; later releases
refuse it.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist

store = f"file://{tempfile.mkstemp()[1]}"
rank = int(os.fork() == 0)  # Two ranks share the GPU. Importing TE may start CUDA.
import transformer_engine.pytorch as te

dist.init_process_group("gloo", store, rank=rank, world_size=2)
workaround = "--workaround" in sys.argv
split = {"parallel_mode": "row", "tp_group": dist.group.WORLD, "init_method": torch.nn.init.ones_}
dist.barrier()
try:
    layer = (te.Linear if workaround else te.LayerNormLinear)(64, 32, bias=False, **split)
except NotImplementedError:
    print("expected a refusal or the whole norm, got a refusal")
    sys.exit(0)
x = torch.full((32, 32), 2.0 * rank - 1, device="cuda")  # The two halves are normalized already.
layer.weight.data.mul_(rank)
got = layer(x)[0, 0].item()
print(f"expected 32, got {got:.0f}")
sys.exit("BUG" if abs(got - 32) > 1 else 0)

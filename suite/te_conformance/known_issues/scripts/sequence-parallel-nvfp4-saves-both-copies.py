"""Under sequence parallelism, LayerNormLinear saves the row-wise NVFP4 copy of its input too."""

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
if not hasattr(recipe, "NVFP4BlockScaling"):
    print("expected no such bug in a TE this old")
    sys.exit(0)
split = {"parallel_mode": "column", "sequence_parallel": True, "tp_group": dist.group.WORLD}
kind = te.Linear if workaround else te.LayerNormLinear
layer, saved = kind(128, 512, params_dtype=torch.bfloat16, **split), []
x = torch.randn(384, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
with te.fp8_autocast(fp8_recipe=recipe.NVFP4BlockScaling()), hooks:
    y = layer(x)
got = sum(t.dtype == torch.uint8 and t.numel() == x.numel() // 2 for t in saved)
print(f"expected one FP4 copy of the input to be saved, got {got}")
sys.exit("BUG" if got > 1 else 0)

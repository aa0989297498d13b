"""Under FSDP2, each MXFP8 parameter has a dequantized copy of its shard beside it."""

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
if not hasattr(te.tensor.mxfp8_tensor.MXFP8Tensor, "fsdp_pre_all_gather"):
    print("expected no such bug in a TE this old")
    sys.exit(0)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
with te.fp8_model_init(not workaround, recipe=recipe.MXFP8BlockScaling()):
    layer = te.Linear(128, 512, bias=False, params_dtype=torch.bfloat16, device="meta")
fully_shard(layer, mesh=mesh).reset_parameters()
with te.fp8_autocast(fp8_recipe=recipe.MXFP8BlockScaling()):
    layer(torch.randn(384, 128, device="cuda", dtype=torch.bfloat16)).sum().backward()
(shard,) = layer._get_fsdp_state()._fsdp_param_group.fsdp_params
flat = shard._sharded_param_data
got = flat.nbytes * (type(flat) is not type(shard.sharded_param._local_tensor))
print(f"expected no second copy of the shard, got {got} bytes")
sys.exit("BUG" if got else 0)

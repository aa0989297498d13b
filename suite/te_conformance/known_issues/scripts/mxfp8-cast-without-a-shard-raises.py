"""cast_master_weights_to_fp8 raises UnboundLocalError on a rank that owns no MXFP8 shard."""

import sys

import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch.tensor import utils

workaround = "--workaround" in sys.argv
if not hasattr(utils, "_cast_master_weights_to_fp8_mxfp8_scaling"):
    print("this release has no cast of master weights to MXFP8")
    sys.exit()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
with te.quantized_model_init(recipe=recipe.MXFP8BlockScaling()):
    layer = te.Linear(128, 128, params_dtype=torch.bfloat16)
shard, start = (torch.ones(4096, device="cuda"), 0) if workaround else (None, None)
try:
    utils.cast_master_weights_to_fp8([layer.weight], [shard], [start], None)
except UnboundLocalError as error:
    if "master_weight_dtype" not in str(error):
        raise
    print(f"expected a cast, got {error!r}")
    sys.exit("BUG")
print("expected a cast, and nothing raised")

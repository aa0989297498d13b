"""cast_master_weights_to_fp8 only marks the transposed copy as stale, so a graph goes on reading
the old one.
"""

import importlib.util
import sys

import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
if not importlib.util.find_spec("transformer_engine.pytorch.tensor.utils"):
    print("this release has no cast of master weights")
    sys.exit()
utils = importlib.import_module("transformer_engine.pytorch.tensor.utils")
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
with te.fp8_model_init(recipe=recipe.Float8CurrentScaling()):
    layer, x = te.Linear(32, 32), torch.randn(32, 32, device="cuda", requires_grad=True)
if not workaround:
    layer = te.make_graphed_callables(
        layer, (x,), fp8_enabled=True, fp8_recipe=recipe.Float8CurrentScaling()
    )
utils.cast_master_weights_to_fp8([layer.weight], [torch.ones(1024, device="cuda")], [0], None)
with te.fp8_autocast(fp8_recipe=recipe.Float8CurrentScaling()):
    y = layer(x)
got = torch.autograd.grad(y.sum(), x)[0].mean().item()
print(f"expected an input gradient of 32 through a weight of ones, got {got:.1f}")
sys.exit("BUG" if abs(got - 32) > 4 else 0)

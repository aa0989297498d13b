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
on_blackwell = te.utils.get_device_compute_capability() >= (10, 0)
scaling = recipe.Float8BlockScaling() if on_blackwell else recipe.Float8CurrentScaling()
with te.fp8_model_init(recipe=scaling):
    layer, x = te.Linear(128, 128), torch.randn(128, 128, device="cuda", requires_grad=True)
if not workaround:
    layer = te.make_graphed_callables(layer, (x,), fp8_enabled=True, fp8_recipe=scaling)
utils.cast_master_weights_to_fp8([layer.weight], [torch.ones(128**2, device="cuda")], [0], None)
with te.fp8_autocast(fp8_recipe=scaling):
    y = layer(x)
got = torch.autograd.grad(y.sum(), x)[0].mean().item()
print(f"expected an input gradient of 128 through a weight of ones, got {got:.1f}")
sys.exit("BUG" if abs(got - 128) > 16 else 0)

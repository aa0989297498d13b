"""Float8CurrentScaling(use_power_2_scales=True) does not reach the modules' quantizers."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
if not hasattr(recipe.Float8CurrentScaling, "use_power_2_scales"):
    print("this release has no use_power_2_scales")
    sys.exit()
scaling = recipe.Float8CurrentScaling(use_power_2_scales=True)
if workaround:
    scaling.fp8_quant_fwd_inp = recipe.QParams(power_2_scale=True)
layer = te.Linear(32, 32, bias=False, init_method=torch.nn.init.eye_)
with te.fp8_autocast(fp8_recipe=scaling):
    got = layer(torch.full((32, 32), 1.05, device="cuda"))[0, 0].item()
print(f"expected a power-of-two scale to round 1.05 to 1, got {got:.2f}")
sys.exit("BUG" if abs(got - 1) > 0.01 else 0)

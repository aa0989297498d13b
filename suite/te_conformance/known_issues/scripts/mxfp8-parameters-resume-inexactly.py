"""MXFP8 parameters are requantized from their row-wise copy when they are loaded, and up to 2.2
do not unpickle.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
with te.fp8_model_init(recipe=recipe.MXFP8BlockScaling()):
    layer, resumed = te.Linear(128, 128), te.Linear(128, 128)
values = torch.randn(128, 128, device="cuda") * torch.randn(128, 1, device="cuda").mul(3).exp()
layer.weight.data.copy_(values)
resumed.load_state_dict({"weight": values if workaround else layer.weight}, strict=False)
copies = [module.weight._columnwise_data for module in (layer, resumed)]
differing = (copies[0] != copies[1]).sum().item()
print(f"expected the column-wise copy to load as it was, got {differing} bytes that differ")
sys.exit("BUG" if differing else 0)

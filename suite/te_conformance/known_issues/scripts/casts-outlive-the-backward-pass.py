"""GroupedLinear, and from 2.6 to 2.13 te.ops, keep their cast tensors after the backward pass
while its graph lives.
"""

import gc
import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
layer = te.GroupedLinear(2, 128, 256, params_dtype=torch.bfloat16)
x = torch.randn(384, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    loss = layer(x, [192, 192]).sum()
loss.backward()
loss = loss.detach() if workaround else loss
gc.collect()
codes = (t for t in gc.get_objects() if type(t) is torch.Tensor and t.dtype == torch.uint8)
got = sum(t.numel() == 128 * 256 for t in codes)
print(f"expected no cast of a weight after the backward pass, got {got}")
sys.exit("BUG" if got else 0)

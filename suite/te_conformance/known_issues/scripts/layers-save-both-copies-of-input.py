"""A layer saves the row-wise copy of its FP8 input too, which the backward pass never reads."""

import gc
import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
layer = te.GroupedLinear(2, 128, 256, params_dtype=torch.bfloat16)
x = torch.randn(384, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    y = te.checkpoint(layer, x, [192, 192]) if workaround else layer(x, [192, 192])
codes = (t for t in gc.get_objects() if type(t) is torch.Tensor and t.dtype == torch.uint8)
got = len({t.data_ptr() for t in codes if t.numel() == 192 * 128}) / 2
print(f"expected one FP8 copy of the input, got {got:g}")
sys.exit("BUG" if got > 1 else 0)

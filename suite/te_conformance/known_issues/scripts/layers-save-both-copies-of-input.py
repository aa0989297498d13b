"""A layer saves the row-wise copy of its FP8 input too, which the backward pass never reads."""

import gc
import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
blackwell = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (10, 0)
layer = te.Linear(128, 256) if blackwell else te.GroupedLinear(1, 128, 256)
x = torch.randn(384, 128, device="cuda", requires_grad=True)
given = [x] if blackwell else [x, [384]]
with te.fp8_autocast(fp8_recipe=recipe.MXFP8BlockScaling() if blackwell else None):
    y = te.checkpoint(layer, *given) if workaround else layer(*given)
codes = (t for t in gc.get_objects() if type(t) is torch.Tensor and t.dtype == torch.uint8)
got = len({t.data_ptr() for t in codes if t.numel() == x.numel()})
print(f"expected one FP8 copy of the input, got {got:g}")
sys.exit("BUG" if got > 1 else 0)

"""LayerNormMLP saves the row-wise copies of its GEMMs' inputs too, which the backward pass
never reads.
"""

import gc
import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine import __version__
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

blackwell = FP8GlobalStateManager.is_mxfp8_available()[0]
with_two_copies = recipe.MXFP8BlockScaling() if blackwell else recipe.DelayedScaling()
layer = (te.LayerNormLinear if workaround else te.LayerNormMLP)(128, 256)
x = torch.randn(384, 128, device="cuda", requires_grad=True)
with te.fp8_autocast(fp8_recipe=with_two_copies):
    y = te.checkpoint(layer, x) if workaround and __version__.startswith("2.1.") else layer(x)
codes = (t for t in gc.get_objects() if type(t) is torch.Tensor and t.dtype == torch.uint8)
got = len({t.data_ptr() for t in codes if t.numel() == x.numel()})
print(f"expected one FP8 copy of the norm's output to be saved, got {got}")
sys.exit("BUG" if got > 1 else 0)

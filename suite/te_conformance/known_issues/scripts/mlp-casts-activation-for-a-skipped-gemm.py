"""Under a block recipe, LayerNormMLP makes the column-wise copy of its activation also when no
weight gradient follows.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

blackwell = FP8GlobalStateManager.is_mxfp8_available()[0]
in_blocks = recipe.MXFP8BlockScaling() if blackwell else recipe.Float8BlockScaling()
layer = te.Linear(128, 128) if workaround else te.LayerNormMLP(128, 128)
with torch.no_grad(), te.fp8_autocast(fp8_recipe=in_blocks):
    layer(torch.randn(384, 128, device="cuda"))
got = layer.quantizers["scaling_fwd"][-3].columnwise_usage  # That of the last GEMM's input.
print(f"expected no column-wise cast without gradients, got {int(got)}")
sys.exit("BUG" if got else 0)

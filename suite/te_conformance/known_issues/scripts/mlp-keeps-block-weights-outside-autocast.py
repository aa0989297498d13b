"""Outside autocast, LayerNormMLP dequantizes only per-tensor FP8 parameters, and its GEMM
raises.
"""

import re
import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch.fp8 import check_mxfp8_support

workaround = "--workaround" in sys.argv
blocks = recipe.MXFP8BlockScaling() if check_mxfp8_support()[0] else recipe.Float8BlockScaling()
with te.fp8_model_init(recipe=blocks):
    layer = te.LayerNormMLP(128, 128, params_dtype=torch.bfloat16)
try:
    with torch.no_grad(), te.fp8_autocast(enabled=workaround, fp8_recipe=blocks):
        layer(torch.randn(128, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True))
except (RuntimeError, AttributeError) as error:
    if not re.search("scaling mode|_data_format|from_float8", str(error)):
        raise
    print(f"expected an output, got {error!r}")
    sys.exit("BUG")
print("expected an output, and nothing raised")

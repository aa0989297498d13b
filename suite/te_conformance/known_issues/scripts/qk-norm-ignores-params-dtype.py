"""The query and key norms ignore params_dtype, so attention gets mixed dtypes and raises."""

import inspect
import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
if "qk_norm_type" not in inspect.signature(te.MultiheadAttention).parameters:
    print("this release has no qk_norm_type")
    sys.exit()
layer = te.MultiheadAttention(128, 2, qk_norm_type="RMSNorm", params_dtype=torch.bfloat16)
if workaround:
    layer.to(torch.bfloat16)
try:
    layer(torch.randn(32, 2, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True))
except AssertionError as error:
    if "same data type" not in str(error):
        raise
    print(f"expected an output, got {error!r}")
    sys.exit("BUG")
print("expected an output, and nothing raised")

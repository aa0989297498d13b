"""LayerNormMLP with a frozen RMSNorm raises if its input needs no gradient."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
layer = te.LayerNormMLP(32, 32, normalization="RMSNorm")
layer.layer_norm_weight.requires_grad_(False)
try:
    layer(torch.randn(32, 32, device="cuda", requires_grad=workaround))
except AttributeError as error:
    if "requires_grad" not in str(error):
        raise
    print(f"expected an output, got {error!r}")
    sys.exit("BUG")
print("expected an output, and nothing raised")

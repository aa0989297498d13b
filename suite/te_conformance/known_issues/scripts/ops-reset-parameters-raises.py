"""reset_parameters() of a norm or a bias of te.ops raises unless it is on the meta device."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
bias = te.ops.Bias(32)
try:
    with torch.set_grad_enabled(not workaround):
        bias.reset_parameters()
except RuntimeError as error:
    print(f"expected new values, got {error!r}")
    sys.exit("BUG")
print("expected new values, got them")

"""te.ops read their saved tensors more than once, which TE's saved-tensor hooks do not allow."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
layer = (te.Linear if workaround else te.ops.Linear)(32, 32)
y = te.checkpoint(
    layer, torch.randn(32, 32, device="cuda", requires_grad=True), use_reentrant=False
)
try:
    y.backward(torch.ones_like(y))
except (RuntimeError, TypeError) as error:
    if "unpack" not in str(error):
        raise
    print(f"expected a backward pass, got {error!r}")
    sys.exit("BUG")
print("expected a backward pass, and nothing raised")

"""te.ops.GroupedLinear demands main_grad also of frozen weights."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
layer = te.ops.GroupedLinear(2, 128, 128, bias=False, accumulate_into_main_grad=not workaround)
layer.requires_grad_(False)
try:
    layer(
        torch.randn(256, 128, device="cuda", requires_grad=True),
        torch.tensor([128, 128], device="cuda"),
    )
except RuntimeError as error:
    if "MAIN GRAD NOT FOUND" not in str(error):
        raise
    print(f"expected an output of frozen experts, got {error!r}")
    sys.exit("BUG")
print("expected an output of frozen experts, and nothing raised")

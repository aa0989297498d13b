"""The learnable softmax offset starts as whatever its memory held."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
if "softmax_type" not in te.DotProductAttention.__init__.__code__.co_varnames:
    print("expected no such bug in a TE this old")
    sys.exit(0)
torch.use_deterministic_algorithms(True, warn_only=True)  # Fresh memory then holds NaN.
try:
    offset = te.DotProductAttention(8, 16, softmax_type="learnable").softmax_offset.detach()
finally:
    torch.use_deterministic_algorithms(False)
got = (offset.zero_() if workaround else offset)[0].item()
print(f"expected an offset of 0, got {got}")
sys.exit("BUG" if got != 0 else 0)

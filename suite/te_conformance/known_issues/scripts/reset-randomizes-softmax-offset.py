"""reset_parameters() draws the learnable softmax offset at random, where a new module starts it at
zero.
"""

import sys

import torch
import transformer_engine.pytorch as te

if "softmax_type" not in te.DotProductAttention.__init__.__code__.co_varnames:
    print("expected no such bug in a TE this old")
    sys.exit(0)
torch.use_deterministic_algorithms(True, warn_only=True)  # Older releases then start from NaN.
try:
    attention = te.DotProductAttention(8, 16, softmax_type="learnable")
finally:
    torch.use_deterministic_algorithms(False)
new = attention.softmax_offset[0].item()
attention.reset_parameters()
offset = attention.softmax_offset.detach()
got = (offset.zero_() if "--workaround" in sys.argv else offset)[0].item()
print(f"expected the offset of a new module, {new}, got {got}")
sys.exit("BUG" if new == 0 != got else 0)

"""Permutations and paddings keep their offsets in 32 bits, and read outside their tensors past
2^31 elements.
"""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
count = 2**17 if workaround else 2**18 + 3
tokens = torch.ones(count, 8192, dtype=torch.bfloat16, device="cuda")
tokens[-1] = 2
experts = torch.zeros(count, 1, dtype=torch.int32, device="cuda")
try:
    got = te.moe_permute(tokens, experts, count, map_type="index")[0][-1, 0].item()
except RuntimeError as error:
    if "CUDA" not in str(error):
        raise
    print(f"expected permuted tokens, got {error!r}")
    sys.exit("BUG")
print(f"expected the last token, which holds 2, got {got}")
sys.exit("BUG" if got != 2 else 0)

"""Unfused self-attention raises on the mask that it makes from cu_seqlens, and in 2.1 makes
none.
"""

import os
import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
os.environ.update(NVTE_FLASH_ATTN="0", NVTE_FUSED_ATTN="0")
attention, x = (
    te.DotProductAttention(2, 64, attn_mask_type="padding"),
    torch.randn(32, 2, 2, 64, device="cuda", requires_grad=True),
)
ends = torch.tensor([0, 32, 64], dtype=torch.int32, device="cuda")
mask = torch.zeros(2, 1, 1, 32, dtype=torch.bool, device="cuda") if workaround else None
try:
    attention(x, x, x, mask, cu_seqlens_q=ends, cu_seqlens_kv=ends)
except AttributeError as error:
    if "squeeze" not in str(error):
        raise
    print(f"expected an output, got {error!r}")
    sys.exit("BUG")
print("expected an output, and nothing raised")

"""Unfused attention ignores the padding between packed sequences, and returns too few tokens."""

import os
import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
os.environ.update(NVTE_FLASH_ATTN="0", NVTE_FUSED_ATTN="0")
attention = te.DotProductAttention(1, 16, qkv_format="thd", attn_mask_type="padding")
ends = torch.tensor([0, 6, 12], dtype=torch.int32, device="cuda")
padded = ends if workaround else torch.tensor([0, 8, 16], dtype=torch.int32, device="cuda")
x = torch.randn(int(padded[-1]), 1, 16, dtype=torch.bfloat16, device="cuda", requires_grad=True)
lengths = {"cu_seqlens_q": ends, "cu_seqlens_q_padded": padded, "max_seqlen_q": 8}
lengths |= {name.replace("_q", "_kv"): value for name, value in lengths.items()}
try:
    y = attention(x, x, x, **lengths)
except ValueError as error:
    print(f"this release declines the call: {error!r}")
    sys.exit()
print(f"expected {len(x)} tokens, got {len(y)}")
sys.exit("BUG" if len(y) != len(x) else 0)

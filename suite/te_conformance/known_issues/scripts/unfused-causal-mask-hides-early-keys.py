"""Unfused attention takes the number of keys for a window, so later queries lose the first keys."""

import os
import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
os.environ.update(NVTE_FLASH_ATTN="0", NVTE_FUSED_ATTN="0")
kind = "arbitrary" if workaround else "causal"
attention = te.DotProductAttention(1, 16, attention_type="cross", attn_mask_type=kind)
q, k = torch.zeros(8, 1, 1, 16, device="cuda"), torch.zeros(2, 1, 1, 16, device="cuda")
v = torch.tensor([1.0, 3.0], device="cuda").view(2, 1, 1, 1).repeat(1, 1, 1, 16)
mask = torch.ones(1, 1, 8, 2, dtype=torch.bool, device="cuda").triu(1) if workaround else None
got = attention(q, k, v, mask)[3, 0, 0].item()
print(f"expected the fourth query to get the mean of both values, 2, got {got}")
sys.exit("BUG" if abs(got - 2) > 0.1 else 0)

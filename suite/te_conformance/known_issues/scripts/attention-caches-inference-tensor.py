"""Attention caches cu_seqlens made under inference_mode, and training at that shape then raises."""

import os
import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
os.environ.update(NVTE_FLASH_ATTN="0", NVTE_UNFUSED_ATTN="0")
attention, x = (
    te.DotProductAttention(2, 64),
    torch.randn(192, 3, 2, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True),
)
with torch.no_grad() if workaround else torch.inference_mode():
    attention(x, x, x)
try:
    attention(x, x, x)
except RuntimeError as error:
    if "Inference tensors" not in str(error):
        raise
    print(f"expected a training pass, got {error!r}")
    sys.exit("BUG")
print("expected a training pass, and nothing raised")

"""Under torch.autocast, RotaryPositionEmbedding computes its angles in 16 bits."""

import sys

import torch

workaround = "--workaround" in sys.argv
try:
    from transformer_engine.pytorch.attention import RotaryPositionEmbedding
except ImportError:  # TE 2.2 keeps it here.
    from transformer_engine.pytorch.dot_product_attention.rope import RotaryPositionEmbedding
with torch.autocast("cuda", torch.bfloat16, enabled=not workaround):
    got = RotaryPositionEmbedding(64)(4096)[4001, 0, 0, 0].item()
print(f"expected a first angle of 4001 at position 4001, got {got}")
sys.exit("BUG" if got != 4001 else 0)

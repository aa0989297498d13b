"""Attention with a KV cache and rotary embeddings raises for more than one sequence."""

import collections
import os
import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
if not hasattr(te.InferenceParams, "pre_step"):
    print("expected no such bug in a TE this old")
    sys.exit(0)
os.environ.update(NVTE_FLASH_ATTN="0", NVTE_FUSED_ATTN="0")
batch, layer = 1 if workaround else 2, te.MultiheadAttention(64, 2).eval()
cache = te.InferenceParams(batch, 64, 2, 32, torch.float32, qkv_format="sbhd")
cache.pre_step(collections.OrderedDict.fromkeys(range(batch), 8))
x, angles = torch.randn(8, batch, 64, device="cuda"), torch.zeros(64, 1, 1, 32, device="cuda")
try:
    layer(x, attn_mask_type="padding_causal", rotary_pos_emb=angles, inference_params=cache)
except TypeError as error:
    print(f"expected a forward pass, got {error!r}")
    sys.exit("BUG")
print("expected a forward pass, got one")

"""moe_permute and moe_unpermute with an index map read their tokens as if they were contiguous."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
tokens = torch.randn(8, 8, device="cuda").T
experts = torch.arange(8, dtype=torch.int32, device="cuda")[:, None]
got, _ = te.moe_permute(tokens.contiguous() if workaround else tokens, experts, 8, map_type="index")
differing = (got != tokens).sum().item()
print(f"expected tokens that are in order to stay so, got {differing} elements that differ")
sys.exit("BUG" if differing else 0)

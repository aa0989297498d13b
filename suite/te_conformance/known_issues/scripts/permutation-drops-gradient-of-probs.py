"""The probabilities get no gradient from a permutation whose tokens need none."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
tokens = torch.ones(2, 8, device="cuda", requires_grad=workaround)
probs = torch.ones(2, 2, device="cuda", requires_grad=True)
rows, places = te.moe_permute(tokens, torch.eye(2, dtype=torch.bool, device="cuda"), 2)
te.moe_unpermute(rows, places, probs, tokens.shape).sum().backward()
got = None if probs.grad is None else probs.grad[0, 0].item()
print(f"expected a gradient of 8 for a probability, got {got}")
sys.exit("BUG" if got != 8 else 0)

"""The fused cross entropy gives NaN if the first 32768 logits of a token are all minus infinity."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
if not hasattr(te, "parallel_cross_entropy"):
    print("this release has no parallel_cross_entropy")
    sys.exit()
logits = torch.zeros(1, 1, 32770, device="cuda")
logits[..., :32768] = -1e30 if workaround else -torch.inf
loss = te.parallel_cross_entropy(logits, torch.tensor([[32769]], device="cuda"))
print(f"expected a loss of 0.693 for two equal choices, got {loss.item():.3f}")
sys.exit("BUG" if loss.isnan().any() else 0)

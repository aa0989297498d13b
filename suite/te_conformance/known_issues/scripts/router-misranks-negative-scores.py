"""The fused router misranks negative scores, and rounds small ones as it marks its choice."""

import sys

import torch
from transformer_engine.pytorch.router import fused_topk_with_score_function

workaround = "--workaround" in sys.argv
logits = -200 - torch.arange(8.0, device="cuda").flip(0)[None]
if workaround:
    chosen = logits.topk(2).indices[0]
else:
    _, routed = fused_topk_with_score_function(logits, 2, False, None, None, None, "softmax", None)
    chosen = routed[0].nonzero()[:, 0]
got = sorted(chosen.tolist())
print(f"expected the experts with the largest logits, [6, 7], got {got}")
sys.exit("BUG" if got != [6, 7] else 0)

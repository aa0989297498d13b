"""Sigmoid scores for the auxiliary loss are not normalized when each token has one expert."""

import importlib.util
import sys

import torch

workaround = "--workaround" in sys.argv
if not importlib.util.find_spec("transformer_engine.pytorch.router"):
    print("this release has no fused router")
    sys.exit()
router = importlib.import_module("transformer_engine.pytorch.router")
_, scores = router.fused_compute_score_for_moe_aux_loss(
    torch.zeros(4, 8, device="cuda"), 1, "sigmoid"
)
if workaround:
    scores = scores / scores.sum(-1, keepdim=True)
got = scores[0].sum().item()
print(f"expected a token's scores to add up to 1, got {got}")
sys.exit("BUG" if abs(got - 1) > 0.01 else 0)

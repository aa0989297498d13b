"""The backward pass of the scores for the auxiliary loss raises on logits with three axes."""

import importlib.util
import sys

import torch

workaround = "--workaround" in sys.argv
if not importlib.util.find_spec("transformer_engine.pytorch.router"):
    print("this release has no fused router")
    sys.exit()
router = importlib.import_module("transformer_engine.pytorch.router")
logits = torch.randn(4, 2, 8, device="cuda", requires_grad=True)
given = logits.flatten(0, 1) if workaround else logits
_, scores = router.fused_compute_score_for_moe_aux_loss(given, 2, "softmax")
try:
    scores.backward(torch.ones_like(scores))
except RuntimeError as error:
    if "invalid gradient" not in str(error):
        raise
    print(f"expected a backward pass, got {error!r}")
    sys.exit("BUG")
print("expected a backward pass, and nothing raised")

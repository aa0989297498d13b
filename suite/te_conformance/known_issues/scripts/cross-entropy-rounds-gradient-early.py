"""The fused cross entropy rounds a probability to BF16 before it subtracts 1, so a confident
token's gradient is noise.
"""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
if not hasattr(te, "parallel_cross_entropy"):
    print("this release has no parallel_cross_entropy")
    sys.exit()
logits = torch.tensor([[[8.0, 0.0]]], dtype=torch.bfloat16, device="cuda", requires_grad=True)
labels = torch.zeros(1, 1, dtype=torch.long, device="cuda")
te.parallel_cross_entropy(
    logits.float() if workaround else logits.clone(), labels, 0.0, True
).backward()
got = logits.grad[0, 0, 0].item()
print(f"expected a gradient of -0.000335 for the label, got {got:.6f}")
sys.exit("BUG" if abs(got + 0.000335) > 0.00005 else 0)

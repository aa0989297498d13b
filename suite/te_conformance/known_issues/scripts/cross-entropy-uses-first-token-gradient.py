"""The fused cross entropy scales every token's gradient by the first token's, so a loss mask is
lost.
"""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
if not hasattr(te, "parallel_cross_entropy"):
    print("this release has no parallel_cross_entropy")
    sys.exit()
logits, labels = (
    torch.randn(1, 2, 16, device="cuda", requires_grad=True),
    torch.zeros(1, 2, dtype=torch.long, device="cuda"),
)
if workaround:
    losses = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none")
else:
    losses = te.parallel_cross_entropy(logits.clone(), labels)
(losses * torch.tensor([[1.0, 0.0]], device="cuda")).sum().backward()
got = logits.grad[0, 1].abs().max().item()
print(f"expected no gradient for the masked token, got up to {got:.2f}")
sys.exit("BUG" if got != 0 else 0)

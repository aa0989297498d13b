"""The fused cross entropy divides the gradient by the number of tokens also without reduce_loss."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
if not hasattr(te, "parallel_cross_entropy"):
    print("this release has no parallel_cross_entropy")
    sys.exit()
logits = torch.zeros(1, 4, 2, device="cuda", requires_grad=True)
labels = torch.zeros(1, 4, dtype=torch.long, device="cuda")
if workaround:
    losses = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none")
else:
    losses = te.parallel_cross_entropy(logits.clone(), labels)
losses.backward(torch.ones_like(losses))
got = logits.grad[0, 0, 1].item()
print(f"expected a gradient of 0.5 for the wrong one of two classes, got {got}")
sys.exit("BUG" if abs(got - 0.5) > 0.01 else 0)

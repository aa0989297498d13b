"""The mean of the fused cross entropy counts ignored tokens too."""

import inspect
import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.pytorch.cross_entropy import CrossEntropyFunction

workaround = "--workaround" in sys.argv
if "ignore_idx" not in inspect.signature(CrossEntropyFunction.forward).parameters:
    print("this release has no ignore_idx")
    sys.exit()
logits, labels = torch.zeros(1, 2, 2, device="cuda"), torch.tensor([[0, -100]], device="cuda")
loss = te.parallel_cross_entropy(logits, labels, 0.0, True).item()
if workaround:
    loss *= labels.numel() / (labels != -100).sum().item()
print(f"expected the one counted token's loss of 0.693, got {loss:.3f}")
sys.exit("BUG" if abs(loss - 0.693) > 0.01 else 0)

"""Passing ignore_idx makes the backward pass of the fused cross entropy raise."""

import inspect
import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.pytorch.cross_entropy import CrossEntropyFunction

workaround = "--workaround" in sys.argv
if "ignore_idx" not in inspect.signature(CrossEntropyFunction.forward).parameters:
    print("this release has no ignore_idx")
    sys.exit()
logits, labels = (
    torch.randn(1, 2, 16, device="cuda", requires_grad=True),
    torch.tensor([[3, 0]], device="cuda"),
)
if workaround:
    loss = te.parallel_cross_entropy(logits.clone(), labels.where(labels != 0, -100), 0.0, True)
else:
    loss = te.parallel_cross_entropy(logits.clone(), labels, 0.0, True, None, 0)
try:
    loss.backward()
except RuntimeError as error:
    if "incorrect number of gradients" not in str(error):
        raise
    print(f"expected a backward pass, got {error!r}")
    sys.exit("BUG")
print("expected a backward pass, and nothing raised")

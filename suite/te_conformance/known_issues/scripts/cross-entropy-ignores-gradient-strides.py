"""The fused cross entropy reads its incoming gradient as if it were contiguous."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv


def gradient(weights):
    torch.manual_seed(0)
    logits, labels = (
        torch.randn(2, 3, 16, device="cuda", requires_grad=True),
        torch.zeros(2, 3, dtype=torch.long, device="cuda"),
    )
    te.parallel_cross_entropy(logits.clone(), labels).backward(weights)
    return logits.grad


transposed = torch.arange(6.0, device="cuda").view(3, 2).T
got = gradient(transposed.contiguous() if workaround else transposed)
differing = (got != gradient(transposed.contiguous())).sum().item()
print(f"expected the layout of the incoming gradient to change no element, got {differing}")
sys.exit("BUG" if differing else 0)

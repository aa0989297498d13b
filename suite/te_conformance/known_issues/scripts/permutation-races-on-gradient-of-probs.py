"""One warp can zero a probability's gradient after another has written it."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
tokens, probs = (
    torch.randn(4096, 1024, dtype=torch.bfloat16, device="cuda", requires_grad=True),
    torch.randn(4096, 256, device="cuda", requires_grad=True),
)
routed = torch.zeros_like(probs, dtype=torch.bool).scatter(1, probs.topk(8).indices, True)
lost = 0
for _ in range(200):
    if workaround:
        permuted = probs.T[routed.T]
    else:
        permuted = te.moe_permute_with_probs(tokens, probs, routed, 8 * 4096)[1]
    lost += (
        (torch.autograd.grad(permuted, probs, torch.ones_like(permuted))[0] != routed).sum().item()
    )
print(f"expected a gradient of 1 for each chosen expert, got {lost} others in 200 tries")
sys.exit("BUG" if lost else 0)

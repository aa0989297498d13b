"""Fused RoPE turns the gradient as if every sequence started at position 0."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
if not hasattr(te.attention, "rope"):
    print("this release has no start_positions")
    sys.exit()
x, angles = (
    torch.randn(16, 1, 1, 64, device="cuda", requires_grad=True),
    torch.randn(64, 1, 1, 32, device="cuda").tile(2),
)
start = torch.tensor([7], dtype=torch.int32, device="cuda")
y = te.attention.rope.apply_rotary_pos_emb(x, angles, start_positions=start, fused=not workaround)
y.backward(y.detach())  # The backward pass undoes the rotation.
error = ((x.grad - x).norm() / x.norm()).item()
print(f"expected to get the input back, got an error of {error:.4f}")
sys.exit("BUG" if error > 0.01 else 0)

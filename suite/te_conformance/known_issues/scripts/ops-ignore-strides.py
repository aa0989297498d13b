"""Without FP8, te.ops.Linear reads a strided input or gradient as if it were dense."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
layer, x = (
    te.ops.Linear(32, 32, bias=False),
    torch.randn(32, 32, device="cuda", requires_grad=True).T,
)
y, wanted = layer(x.contiguous() if workaround else x), x @ layer.weight.T
error = ((y - wanted).norm() / wanted.norm()).item()
print(f"expected an error under 0.01 on a transposed input, got {error:.4f}")
sys.exit("BUG" if error > 0.01 else 0)

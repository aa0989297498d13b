"""The gradient of a norm output that is returned gathered is dropped, also on one rank."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
layer = te.LayerNormLinear(
    32, 32, return_layernorm_output=True, return_layernorm_output_gathered=not workaround
)
y, normed = layer(torch.randn(32, 32, device="cuda", requires_grad=True))
(0 * y + normed).sum().backward()
got = layer.layer_norm_bias.grad[0].item()
print(f"expected a gradient of 32 for the norm's bias, got {got}")
sys.exit("BUG" if got != 32 else 0)

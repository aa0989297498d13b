"""Fused modules add a bias that they also return, so TransformerLayer adds it twice."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
layer = te.LayerNormLinear(32, 32, return_bias=not workaround, init_method=torch.nn.init.zeros_)
torch.nn.init.ones_(layer.bias)
result = layer(torch.randn(32, 32, device="cuda", requires_grad=True))
got = (result if workaround else result[0] + result[1])[0, 0].item()
print(f"expected a weight of 0 and a bias of 1 to give 1, got {got}")
sys.exit("BUG" if got != 1 else 0)

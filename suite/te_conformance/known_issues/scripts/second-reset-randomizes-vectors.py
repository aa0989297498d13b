"""reset_parameters() on a module that has its values draws norms and biases at random, as if
they were weights.
"""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
layer = te.LayerNormLinear(32, 32, device="meta" if workaround else torch.device("meta"))
layer.reset_parameters()
got = layer.layer_norm_weight.mean().item()
print(f"expected a gamma of 1, got {got:.2f}")
sys.exit("BUG" if got != 1 else 0)

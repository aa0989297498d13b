"""TE's modules no longer select their GPU, and casts, unlike GEMMs and norms, do not either."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
assert torch.cuda.device_count() > 1, "it needs two GPUs"
here, there = torch.cuda.current_device(), 1 - min(torch.cuda.current_device(), 1)
layer, x = te.Linear(32, 32, device=f"cuda:{there}"), torch.ones(32, 32, device=f"cuda:{there}")
try:
    with torch.cuda.device(there if workaround else here), te.fp8_autocast():
        error = (layer(x) - x @ layer.weight.T).abs().max().item()
except RuntimeError as raised:
    error = repr(raised)
print(f"expected the layer's output on another GPU than the current one, got an error of {error}")
sys.exit("BUG" if isinstance(error, str) or not error < 0.1 else 0)

"""The debug features subtract the variance between microbatches or ranks where they should add
it.
"""

import sys

import torch

workaround = "--workaround" in sys.argv
try:
    from transformer_engine.debug.features.utils.stats_computation import compute_variance
except ImportError:
    print("expected no such bug without the debug features")
    sys.exit(0)

parts = torch.tensor([[-1.0, 1.0], [3.0, 5.0]])
with torch.compiler.set_stance("force_eager"):
    got = compute_variance(parts.var(1, correction=0), torch.tensor([2, 2]), parts.sum(1))
got = parts.norm() ** 2 / 4 - parts.mean() ** 2 if workaround else got
print(f"expected a variance of 5, got {got:.0f}")
sys.exit("BUG" if abs(got - 5) > 0.1 else 0)

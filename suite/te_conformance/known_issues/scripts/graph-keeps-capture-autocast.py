"""A graphed module that falls back to eager mode stays in the autocast of its capture."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
layer, second, x = (
    te.Linear(32, 32),
    te.Linear(32, 32),
    torch.randn(32, 32, device="cuda", requires_grad=True),
)
graphed = te.make_graphed_callables(
    layer, (x,), fp8_enabled=True, fp8_recipe=recipe.DelayedScaling()
)
evaluated = (second if workaround else graphed).eval()
with torch.no_grad():
    y, wanted = evaluated(x), x @ evaluated.weight.T + evaluated.bias
error = ((y - wanted).norm() / wanted.norm()).item()
print(f"expected no FP8 outside autocast and an error under 0.01, got {error:.4f}")
sys.exit("BUG" if error > 0.01 else 0)

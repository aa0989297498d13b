"""Evaluation frees the transposed copy of a module's FP8 parameter, and its graph goes on
reading the old one.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
with te.fp8_model_init(recipe=recipe.DelayedScaling()):
    layer, second = te.Linear(32, 32), te.Linear(32, 32)
x = torch.randn(32, 32, device="cuda", requires_grad=True)
graphed = te.make_graphed_callables(
    layer, (x,), fp8_enabled=True, fp8_recipe=recipe.DelayedScaling()
)
with torch.no_grad(), te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    (second if workaround else graphed).eval()(x)
    layer.weight.copy_(torch.zeros(32, 32, device="cuda"))
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    y = graphed.train()(x)
got = torch.autograd.grad(y.sum(), x)[0].abs().max().item()
print(f"expected no input gradient through a weight of zeros, got up to {got:.2f}")
sys.exit("BUG" if got != 0 else 0)

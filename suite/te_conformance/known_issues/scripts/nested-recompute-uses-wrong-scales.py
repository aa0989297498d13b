"""A checkpoint inside a checkpoint is recomputed with the wrong delayed scales."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv


def gradient(call):
    torch.manual_seed(0)
    layer, x = te.Linear(32, 32), torch.randn(32, 32, device="cuda", requires_grad=True)
    for size in (1, 3, 9):
        with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
            y = call(layer, size * x)
        y.sum().backward()
    return layer.weight.grad


def nested(layer, x):
    return te.checkpoint(layer if workaround else lambda x: te.checkpoint(layer, x), x)


differing = (gradient(nested) != gradient(te.checkpoint)).sum().item()
print(f"expected a second level to change no element of the gradient, got {differing}")
sys.exit("BUG" if differing else 0)

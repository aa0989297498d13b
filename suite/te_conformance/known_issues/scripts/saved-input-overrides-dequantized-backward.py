"""With save_original_input, backward_override='dequantized' uses the unquantized input."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
if not hasattr(recipe.Float8CurrentScaling, "backward_override"):
    print("this release has no backward_override")
    sys.exit()


def gradient(**options):
    torch.manual_seed(0)
    layer = te.Linear(32, 32, **options)
    with te.autocast(recipe=recipe.Float8CurrentScaling(backward_override="dequantized")):
        y = layer(torch.randn(32, 32, device="cuda", requires_grad=True))
    y.sum().backward()
    return layer.weight.grad


differing = (gradient(save_original_input=not workaround) != gradient()).sum().item()
print(f"expected the option to change no element of the gradient, got {differing}")
sys.exit("BUG" if differing else 0)

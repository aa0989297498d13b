"""An FP8 parameter that two modules share takes the second one's scale, which has not seen its
amax.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv


def weight(tied):
    torch.manual_seed(0)
    with te.fp8_model_init(recipe=scaling):
        first, second = te.Linear(32, 32), te.Linear(32, 32)
    second.weight = first.weight if tied else second.weight
    with te.fp8_autocast(fp8_recipe=scaling):
        second(first(torch.randn(32, 32, device="cuda", requires_grad=True)))
    first.weight.data.copy_(torch.randn(32, 32, device="cuda") / 100)
    return first.weight.float()


scaling = (
    getattr(recipe, "Float8CurrentScaling", recipe.MXFP8BlockScaling)()
    if workaround
    else recipe.DelayedScaling()
)
differing = (weight(tied=True) != weight(tied=False)).sum().item()
print(f"expected tying to change no element of an updated weight, got {differing}")
sys.exit("BUG" if differing else 0)

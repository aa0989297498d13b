"""In a CUDA graph, the casts of block scaling ignore the flag that skips them."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
if not hasattr(recipe, "Float8BlockScaling"):
    print("expected no such bug in a TE this old")
    sys.exit(0)
chosen = recipe.DelayedScaling() if workaround else recipe.Float8BlockScaling()
model = te.Linear(128, 128)
x = torch.randn(256, 128, device="cuda", requires_grad=True)
options = {"fp8_enabled": True, "fp8_recipe": chosen, "fp8_weight_caching": True}
model = te.make_graphed_callables(model, (x,), allow_unused_input=True, **options)
outputs = []
for first in (True, False):
    with te.fp8_autocast(fp8_recipe=options["fp8_recipe"]):
        outputs.append(model(x, is_first_microbatch=first).detach().clone())
    next(model.parameters()).data.zero_()
got = (outputs[1].norm() / outputs[0].norm()).item()
print(f"expected the cached weight's output after the weight became zero, got {got:.2f} of it")
sys.exit("BUG" if got < 0.5 else 0)

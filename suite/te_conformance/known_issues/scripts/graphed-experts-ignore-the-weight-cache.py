"""In a CUDA graph, GroupedLinear casts its weights again for every microbatch."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv


class Call(torch.nn.Module):
    def forward(self, x, is_first_microbatch=None):
        return self.layer(x, *splits, is_first_microbatch=is_first_microbatch)


model, splits = Call(), [] if workaround else [[256]]
model.layer = te.Linear(128, 128) if workaround else te.GroupedLinear(1, 128, 128)
x = torch.randn(256, 128, device="cuda", requires_grad=True)
options = {"fp8_enabled": True, "fp8_recipe": recipe.DelayedScaling(), "fp8_weight_caching": True}
model = te.make_graphed_callables(model, (x,), allow_unused_input=True, **options)
outputs = []
for first in (True, False):
    with te.fp8_autocast(fp8_recipe=options["fp8_recipe"]):
        outputs.append(model(x, is_first_microbatch=first).detach().clone())
    next(model.parameters()).data.zero_()
got = (outputs[1].norm() / outputs[0].norm()).item()
print(f"expected the cached weight's output after the weight became zero, got {got:.2f} of it")
sys.exit("BUG" if got < 0.5 else 0)

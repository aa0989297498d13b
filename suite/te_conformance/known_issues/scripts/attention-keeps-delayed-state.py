"""Under current scaling, attention keeps delayed-scaling state even when it does not run in FP8."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
scaling = recipe.DelayedScaling() if workaround else recipe.Float8CurrentScaling()
trained, resumed = (te.DotProductAttention(2, 64) for _ in range(2))
x = torch.randn(32, 2, 2, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
with te.fp8_autocast(fp8_recipe=scaling):
    trained(x, x, x)
try:
    resumed.load_state_dict(trained.state_dict())
except RuntimeError as error:
    if "must match the size" not in str(error):
        raise
    print(f"expected the checkpoint to load, got {error!r}")
    sys.exit("BUG")
print("expected the checkpoint to load, and nothing raised")

"""One forward pass outside autocast before state_dict() drops the delayed scales from the
checkpoint.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
layer, x = te.Linear(32, 32), torch.randn(32, 32, device="cuda", requires_grad=True)
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    y = layer(x)
y.sum().backward()
before = layer.state_dict()
with torch.no_grad():
    layer(x)
saved = (before if workaround else layer.state_dict())["_extra_state"]
found = saved is not None and b"amax_history_fwd" in saved.cpu().numpy().tobytes()
print(f"expected the amax history in the checkpoint, got {'it' if found else 'none'}")
sys.exit(0 if found else "BUG")

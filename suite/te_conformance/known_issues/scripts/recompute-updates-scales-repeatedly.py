"""Under recompute, amax is reduced and the scales are updated several times a step: once for
each segment, or for each module.
"""

import sys
from unittest import mock

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch.fp8 import FP8GlobalStateManager as State

workaround = "--workaround" in sys.argv
layers, y = (
    [te.Linear(32, 32) for _ in range(3)],
    torch.randn(32, 32, device="cuda", requires_grad=True),
)
update = State.reduce_and_update_fp8_tensors
with mock.patch.object(State, "reduce_and_update_fp8_tensors", wraps=update) as counted:
    with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
        for layer in layers:
            y = layer(y) if workaround else te.checkpoint(layer, y)
    y.sum().backward()
print(f"expected one update in each direction, got {counted.call_count} in all")
sys.exit("BUG" if counted.call_count > 2 else 0)

"""A norm of te.ops makes the transposed copy of its FP8 output, drops it in a view, and the
next operation transposes again.
"""

import sys
from unittest import mock

import torch
import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
if not hasattr(recipe, "Float8BlockScaling"):
    print("expected no such bug in a TE this old")
    sys.exit(0)
chain = te.ops.Sequential(te.ops.LayerNorm(128), te.ops.Linear(128, 256))
layer = te.LayerNormLinear(128, 256) if workaround else chain
x = torch.randn(192, 2, 128, device="cuda", requires_grad=True)
for _ in range(2):
    with mock.patch.object(tex, "fp8_transpose", wraps=tex.fp8_transpose) as transpose:
        with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
            y = layer(x)
        y.sum().backward()
got = sum(call.args[0].numel() == x.numel() for call in transpose.call_args_list)
print(f"expected the norm's own transposed copy to be used, got {got} more")
sys.exit("BUG" if got else 0)

"""A layer casts its incoming gradient both ways, also when the weight's or the input's
gradient is not needed.
"""

import sys
from unittest import mock

import torch
import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
asked = []


def spying(kernel):
    def spy(*args, **options):
        asked.extend(a.columnwise_usage for a in args if hasattr(a, "columnwise_usage"))
        return kernel(*args, **options)

    return spy


layer = (te.ops.BasicLinear if workaround else te.Linear)(128, 256).requires_grad_(False)
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    y = layer(torch.randn(384, 128, device="cuda", requires_grad=True))
with mock.patch.multiple(
    tex, **{name: spying(getattr(tex, name)) for name in ["quantize", "bgrad_quantize"]}
):
    y.sum().backward()
print(f"expected a row-wise cast of the gradient, got {'both' if asked[0] else 'that'}")
sys.exit("BUG" if asked[0] else 0)

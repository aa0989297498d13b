"""LayerNormLinear and LayerNormMLP make the column-wise copy of a weight in evaluation too,
and from 2.3 so do te.ops.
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


layer = (te.Linear if workaround else te.LayerNormLinear)(128, 256)
spies = mock.patch.multiple(tex, **{name: spying(getattr(tex, name)) for name in ["quantize"]})
with torch.no_grad(), te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()), spies:
    layer(torch.randn(384, 128, device="cuda"))
print(f"expected no column-wise cast without gradients, got {sum(asked)}")
sys.exit("BUG" if any(asked) else 0)

"""te.ops.Bias hands a gradient that arrives in FP8 to a kernel for plain tensors, which gets a null
pointer.
"""

import sys
from contextlib import suppress
from unittest import mock

import torch
import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
first, second = (te.Linear if workaround else te.ops.Linear)(64, 64), te.Linear(64, 64)
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    y = second(first(torch.randn(32, 64, device="cuda")), fp8_grad=True)
pointers, kernel = [], tex.bgrad_quantize


def guarded(gradient, quantizer):
    pointers.append(torch.Tensor.data_ptr(gradient))
    return kernel(gradient if pointers[-1] else gradient.dequantize(), quantizer)


with mock.patch.object(tex, "bgrad_quantize", guarded), suppress(RuntimeError):
    y.sum().backward()
print(f"expected no null pointer for bgrad_quantize, got {pointers.count(0)}")
sys.exit("BUG" if 0 in pointers else 0)

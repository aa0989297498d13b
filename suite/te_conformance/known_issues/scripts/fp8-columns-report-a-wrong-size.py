"""size() of an FP8 tensor that has only its transposed copy mixes up three or more axes, and raises
in 2.1.
"""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine_torch import DType

workaround = "--workaround" in sys.argv
x, scale, amax = (torch.ones(shape, device="cuda") for shape in ((64, 4, 128), 1, 1))
cast = te.tensor.float8_tensor.Float8Quantizer(scale, amax, DType.kFloat8E4M3)(x)
before = cast.size()
cast.update_usage(rowwise_usage=False, columnwise_usage=True)
try:
    got = before if workaround else cast.size()
except AttributeError as error:
    got = repr(error)
print(f"expected {x.size()}, got {got}")
sys.exit("BUG" if got != x.size() else 0)

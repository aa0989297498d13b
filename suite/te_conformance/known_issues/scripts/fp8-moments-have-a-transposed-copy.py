"""FusedAdam keeps a transposed copy of each FP8 moment, so they take as much as FP16 ones."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
dtype = torch.half if workaround else torch.uint8
parameter = torch.ones(128, 128, device="cuda", requires_grad=True)
parameter.grad = torch.ones_like(parameter)
adam = te.optimizers.FusedAdam([parameter], exp_avg_dtype=dtype)
adam.step()
got = getattr(adam.state[parameter]["exp_avg"], "_transpose", None)
print(f"expected no transposed copy of a moment, got {getattr(got, 'shape', None)}")
sys.exit("BUG" if got is not None else 0)

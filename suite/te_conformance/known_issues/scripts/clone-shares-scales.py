"""The clone of a quantized tensor shares its scales, and changes when the original is updated."""

import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
with te.fp8_model_init(recipe=getattr(recipe, "Float8CurrentScaling", recipe.MXFP8BlockScaling)()):
    weight = te.Linear(32, 32, init_method=torch.nn.init.ones_).weight.detach()
kept = weight.dequantize() if workaround else weight.clone()
weight.copy_(torch.full((32, 32), 8.0, device="cuda"))
got = kept.float()[0, 0].item()
print(f"expected the copy to stay at 1 when the original becomes 8, got {got:.0f}")
sys.exit("BUG" if got > 2 else 0)

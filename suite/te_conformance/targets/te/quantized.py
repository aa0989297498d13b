"""Tokens in TE's own quantized tensors, as a trainer casts them."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from te_conformance.spec import Recipe

_TE = "transformer_engine.pytorch"


def cast(x: Tensor, recipe: Recipe, columnwise: bool) -> Any:
    def kind(file: str, name: str) -> Any:
        return getattr(import_module(f"{_TE}.tensor.{file}_tensor"), name)

    e4m3 = import_module("transformer_engine_torch").DType.kFloat8E4M3
    usage = {"rowwise": True, "columnwise": columnwise}
    if recipe.scaling == "nvfp4":
        return kind("nvfp4", "NVFP4Quantizer")(**usage)(x)
    usage["fp8_dtype"] = e4m3
    if recipe.scaling == "mxfp8":
        return kind("mxfp8", "MXFP8Quantizer")(**usage)(x)
    if recipe.scaling == "block_scaling":
        return kind("float8_blockwise", "Float8BlockQuantizer")(block_scaling_dim=1, **usage)(x)
    scale, amax = torch.full((1,), 3.0, device=x.device), torch.zeros(1, device=x.device)
    return kind("float8", "Float8Quantizer")(scale, amax, **usage)(x)

"""`torch.autocast("cuda")`, with CUDA's lists of operations as this torch's headers give them."""

import re
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_HEADER = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()


def _listed(macro):
    body = re.search(rf"#define AT_FORALL_{macro}\(_\)(.*?)\n\n", _HEADER, re.DOTALL)[1]
    return set(re.findall(r"_\((?:ADD_NS\()?(\w+)", body))


_LOWER = _listed("LOWER_PRECISION_FP") | {"__matmul__", "__rmatmul__"}
_FP32 = _listed("FP32") | _listed("FP32_SET_OPT_DTYPE") | _listed("DIFFERENT_REDISPATCH_SIGNATURE")
_FP32 |= {"__pow__", "cross_entropy"}  # These call listed operations.
_WIDEST = _listed("PROMOTE")


def cast_arguments(name, args, kwargs):
    if name in _LOWER:
        dtype = torch.get_autocast_dtype("cuda")
    elif name in _FP32 or (name in _WIDEST and _any_fp32(args)):
        dtype = torch.float32
    else:
        return args, kwargs

    def cast(tensor):
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if eligible else tensor

    return tree_map_only(torch.Tensor, cast, (args, kwargs))


def _any_fp32(args):
    return any(getattr(arg, "dtype", None) == torch.float32 for arg in tree_leaves(args))

"""Assembles the module that TE imports as its compiled part."""

import ast
import enum
import re
import sys
from functools import wraps
from importlib import import_module
from types import ModuleType

import torch

from simulated_gpu import devices
from simulated_gpu.cards import CARD, CUBLAS
from te_stand_in import router
from te_stand_in.architecture import RELEASE
from te_stand_in.tensors import DTYPE_IDS

NAME = "transformer_engine_torch"
_PARTS = (
    *("activations", "casts", "dropout", "gemm", "layouts", "multi_tensor", "norms"),
    *("attention", "optimizers", "permutation", "rope", "router", "shards", "softmax"),
    *("flash", "grouped", "kv_cache", "packed_halves"),
)
_WITH_A_DEVICE_GUARD = (
    *("generic_gemm", "te_general_grouped_gemm", "layernorm_fwd", "rmsnorm_fwd", "fused_attn_fwd"),
)

# TE indexes its scales with these.
_FORWARD_SLOTS = [f"GEMM{n}_{role}" for n in "123" for role in ("INPUT", "WEIGHT", "OUTPUT")]
_BACKWARD_SLOTS = [f"GRAD_{role}{n}" for n in "123" for role in ("OUTPUT", "INPUT")]
_VALUES = DTYPE_IDS | {
    name: value for slots in (_FORWARD_SLOTS, _BACKWARD_SLOTS) for value, name in enumerate(slots)
}
_MEMBER = re.compile(
    r"\b(DType(?=\.k)|NVTE\w*[a-z]\w*|FP8[FB]wdTensors|CommOverlap(?:Type|Algo)|\w+TensorFormat)"
    r"\.(k[A-Z]\w+|[A-Z][A-Z0-9]\w*)"
)


def create(sources):
    module = ModuleType(NAME)
    module.SIMULATED = True
    for name, members in _enums_used_in(sources).items():
        values = {member: _VALUES.get(member, 100 + i) for i, member in enumerate(sorted(members))}
        setattr(module, name, enum.IntEnum(name, values, module=NAME))
    vars(module).update({members.__name__: members for members in router.ENUMS})
    for part in _PARTS:
        for name, kernel in import_module(f"te_stand_in.{part}").KERNELS.items():
            setattr(module, name, _bound(name, kernel))
    module.FP8TensorMeta = type("FP8TensorMeta", (), {})
    module.get_cublasLt_version = lambda: 10000 * CUBLAS[0] + 100 * CUBLAS[1]
    module._num_cublas_streams, module.get_num_cublas_streams = 1, lambda: 1
    module.rowwise_swizzle = module.columnwise_swizzle = lambda data, scales: scales  # To 2.2.
    module.get_cudnn_version = lambda: 91900
    module.__all__ = [name for name in vars(module) if not name.startswith("_")]
    module.__getattr__ = _unwritten
    return module


def lacking(sources):
    """The functions that TE's Python names, and that would raise if a check reached them."""
    named = set()
    for file in (sources / "pytorch").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            match node:
                case ast.Attribute(value=ast.Name("tex"), attr=name):
                    named.add(name)
                case ast.ImportFrom(module=module) if module == NAME:
                    named.update(alias.name for alias in node.names)
    return sorted(name for name in named - vars(sys.modules[NAME]).keys() if name[0].islower())


def _enums_used_in(sources):
    """Members differ from release to release, so they are read off the release itself."""
    enums = {}
    for file in (sources / "pytorch").rglob("*.py"):
        for name, member in _MEMBER.findall(file.read_text()):
            enums.setdefault(name, set()).add(member)
    return enums


def _bound(name, kernel):
    """Like TE's C++, it runs outside autograd, and its errors start with their place."""

    @wraps(kernel)
    def call(*args, **kwargs):
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                return kernel(*args, **kwargs)
        except RuntimeError as error:
            error.args = (f"stand_in.cpp:1 in function {name}: {error}",)
            raise

    guarded = RELEASE >= (2, 10) and name in _WITH_A_DEVICE_GUARD
    return devices.kernel(call, guarded) if CARD else call


def _unwritten(name):
    """Can be imported, subclassed and named in annotations, but not called."""
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*args, **kwargs):
        raise NotImplementedError(f"the stand-in has no {NAME}.{name}")

    return type(name, (), {"__init__": refuse})

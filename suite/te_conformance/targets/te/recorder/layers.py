"""Describes a call of one of TE's modules as a layer that `--model` can check."""

import dataclasses
import enum
import functools
import inspect
import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

_GEMMS = ("Linear", "LayerNormLinear", "LayerNormMLP", "GroupedLinear")
_NORMS = ("LayerNorm", "RMSNorm")
_DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_RECIPES = {
    "DelayedScaling": "delayed",
    "Float8CurrentScaling": "current",
    "Float8BlockScaling": "block_scaling",
    "MXFP8BlockScaling": "mxfp8",
    "NVFP4BlockScaling": "nvfp4",
}
_ATTRIBUTES = {"bias": "use_bias"}
_SPELLINGS = {"checkpoint": "LayerNormMLP.checkpoint"}
# These tell equal layers apart, or are noted in another way.
_IGNORED = {"name", "ub_name", "rng_tracker_name", "layer_number", "params_dtype"}
_IGNORED |= {"m_splits", "key_layer", "value_layer"}

Options = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Call:
    name: str
    """Of TE's class, such as `ops.Linear`."""
    module: Any
    x: Any
    arguments: Options
    """Those that were given, after the first."""
    recipe: str | None
    options: Options
    """Of the recipe and the constructor, where they are not the default."""
    unusual: Options
    """The same of `arguments`."""
    uses: Options
    recomputed: bool


class Layers:
    def __init__(self, te: Any, names: weakref.WeakKeyDictionary[nn.Module, str]) -> None:
        self.te, self.names = te, names
        self.state = te.module.base.FP8GlobalStateManager
        self.called: set[int] = set()
        """The modules that have run in this step."""
        self.checkpoints: list[bool] = []
        """For each open checkpoint, whether it was opened under a recipe."""

    def read(self, name: str, kind: Any, signature: inspect.Signature, bound: Options) -> Call:
        (_, module), (_, x), *rest = bound.items()
        recipe, options = self.recipe() if name not in _NORMS else (None, {})
        options |= _of_constructor(kind, module)
        unusual = _unusual({n: (value, signature.parameters[n].default) for n, value in rest})
        recomputed = torch._C._current_graph_task_id() != -1
        uses = self.uses(module, x, recomputed, dict(rest))
        return Call(name, module, x, dict(rest), recipe, options, unusual, uses, recomputed)

    def entries(self, call: Call) -> Iterator[Options]:
        """The lines of the log for a call that has returned."""
        name, module, x = call.name, call.module, call.x
        common = {"name": self.names.get(module, name), "recipe": call.recipe}
        self.called.add(id(module))
        if name in (*_GEMMS, *_NORMS):
            sizes = _sizes(name, module, x)
            layer = common | sizes | {"options": call.options}
            tokens = math.prod(x.shape) // sizes["in_features"] * _gathered(name, module)
            tokens *= not call.recomputed
            yield {"layer": layer, "uses": call.unusual | call.uses, "tokens": tokens}
            return
        tensors = [value for value in (x, *call.arguments.values()) if torch.is_tensor(value)]
        inputs = [f"{_DTYPES.get(t.dtype, t.dtype)} {list(t.shape)}" for t in tensors]
        other: Options = {"module": name, "inputs": inputs, "recipe": call.recipe}
        other["options"] = call.options | call.unusual
        yield {"call": other, "elements": sum(math.prod(t.shape) for t in tensors)}
        for op in module.modules() if name.startswith("ops.") and not call.recomputed else ():
            if isinstance(op, self.te.ops.BasicLinear):
                yield _as_linear(op, x, common)

    def recipe(self) -> tuple[str | None, Options]:
        return self.open_recipe() if self.state.is_fp8_enabled() else (None, {})

    def open_recipe(self) -> tuple[str | None, Options]:
        """The recipe of the enclosing autocast, also if that only calibrates."""
        recipe = self.state.get_fp8_recipe()
        names = [kind.__name__ for kind in type(recipe).__mro__]
        given = {f.name: (getattr(recipe, f.name), f.default) for f in dataclasses.fields(recipe)}
        for name, (value, _) in given.items():  # Switches move some of these defaults.
            if isinstance(value, bool) or name == "backward_override":
                given[name] = (value, name == "reduce_amax" if isinstance(value, bool) else None)
        return next((_RECIPES[n] for n in names if n in _RECIPES), names[0]), _unusual(given)

    def uses(self, module: Any, x: Any, recomputed: bool, arguments: Options) -> Options:
        """The call's uses, under the names that the grid gives them."""
        if recomputed:  # Its first pass has shown the rest.
            return {} if self.checkpoints else {"torch_checkpoint": True}
        if not torch.is_tensor(x):  # A RoPE table is made from a length.
            x = next(module.buffers(), torch.empty(1))
        quantized, training = self.state.is_fp8_enabled(), torch.is_grad_enabled()
        around = quantized and not all(self.checkpoints)
        graphed = self.te.graph.is_graph_capturing()
        splits = arguments.get("m_splits")
        again = id(module) in self.called and module.training and not graphed
        uses = {
            "is_first_microbatch": arguments.get("is_first_microbatch") is not None,
            "microbatches": again,
            "checkpoint:around_autocast" if around else "checkpoint": bool(self.checkpoints),
            "make_graphed_callables": graphed,
            "get_cpu_offload_context": self.te.cpu_offload.is_cpu_offload_enabled(),
            "torch.autocast": torch.is_autocast_enabled(x.device.type),
            "inference_mode": torch.is_inference_mode_enabled(),
            "no_grad": not (training or module.training or torch.is_inference_mode_enabled()),
            "input_without_grad": training and not x.requires_grad,
            "empty_input": 0 in x.shape,
            "idle_expert": isinstance(splits, list | tuple) and 0 in splits,
        }
        for parameter in module.parameters(recurse=False):
            if training and parameter.numel() and not parameter.requires_grad:
                uses["frozen:matrices" if parameter.dim() == 2 else "frozen:vectors"] = True
        found = {name: True for name, holds in uses.items() if holds}
        hooks = self.checkpoints and not self.te.distributed.use_reentrant_activation_recompute()
        return found | ({"use_reentrant": False} if hooks else {})


def _sizes(name: str, module: Any, x: Any) -> Options:
    width = math.prod(module.weight.shape) if name in _NORMS else x.shape[-1]
    out = getattr(module, "size_per_partition", getattr(module, "out_features", width))
    dtype = getattr(module, "activation_dtype", None) or x.dtype
    sizes = {"in_features": width, "out_features": out, "experts": getattr(module, "num_gemms", 1)}
    return {"module": name, **sizes, "dtype": _DTYPES.get(dtype, str(dtype))}


def _gathered(name: str, module: Any) -> int:
    """How many ranks' tokens its GEMMs see."""
    scattered = name in _GEMMS[:3] and module.sequence_parallel
    return module.tp_size if scattered and getattr(module, "parallel_mode", "") != "row" else 1


def _as_linear(op: Any, x: Any, common: Options) -> Options:
    sizes = {"in_features": op.local_in_features, "out_features": op.local_out_features}
    layer = {"module": "Linear", "dtype": _DTYPES.get(x.dtype), "options": {"bias": False}}
    tokens = math.prod(x.shape[:-1])
    return {"layer": common | sizes | layer, "uses": {"te.ops": True}, "tokens": tokens}


def _of_constructor(kind: Any, module: Any) -> Options:
    """TE keeps most arguments in attributes of the same name."""

    def kept() -> Iterator[tuple[str, tuple[object, object]]]:
        for name, parameter in _parameters(kind).items():
            value = getattr(module, _ATTRIBUTES.get(name, name), None)
            if isinstance(value, bool | int | float | str | tuple):
                yield name, (value, parameter.default)

    store = getattr(module, "wgrad_store", None)
    others = {
        "delay_wgrad_compute": store is not None and store.delay_wgrad_compute(),
        "parameters_split": len(getattr(module, "weight_names", ())) > 1,
        "quantized_model_init": getattr(module, "primary_weights_in_fp8", False),
    }
    options = _unusual(dict(kept())) | {name: True for name, holds in others.items() if holds}
    sizes = ("in_features", "out_features", "num_gemms")
    return {_SPELLINGS.get(name, name): v for name, v in options.items() if name not in sizes}


@functools.cache
def _parameters(kind: Any) -> Any:
    return inspect.signature(kind.__init__).parameters


def _unusual(given: dict[str, tuple[Any, Any]]) -> Options:
    """Of each argument's value and default, the values that differ, as JSON can hold them."""
    options: Options = {}
    for name, (value, default) in given.items():
        if name in _IGNORED or value is None or (value is False and default is None):
            continue
        if isinstance(value, bool | int | float | str | enum.Enum):
            if value not in (default, ""):
                options[name] = value.name if isinstance(value, enum.Enum) else value
        elif callable(value):
            options[f"custom_{name}"] = True
        elif torch.is_tensor(value):
            options[name] = True
        elif isinstance(value, tuple) and all(isinstance(part, int) for part in value):
            options[name] = str(value)
        elif value is not default and not (dataclasses.is_dataclass(value) and value == default):
            options[name] = True
    return options

"""Logs what a captured job does with TE.

It imports nothing else of this package, which the job's Python may lack. It reads no tensor's
values.
"""

import inspect
import os
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import optimizer as optimizers

from .functions import FUNCTIONS, Functions
from .layers import Layers
from .log import After, Log
from .uses import LINEAR_OPS, Uses, is_evaluating

TE = "transformer_engine.pytorch"
FSDP2 = "torch.distributed.fsdp._fully_shard._fsdp_param_group"


class Recorder:
    def __init__(self, folder: str, steps: int) -> None:
        self.log, self.steps_left = Log(folder), steps
        self.uses = Uses(self.log, _versions)
        self.functions = Functions(self.uses)
        self.names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self.layers: Layers | None = None
        self.in_a_step = self.anything_returned = False
        nn.modules.module.register_module_parameter_registration_hook(self.on_registration)
        nn.modules.module.register_module_module_registration_hook(self.on_registration)
        optimizers.register_optimizer_step_pre_hook(self.before_step)
        optimizers.register_optimizer_step_post_hook(self.after_step)

    def wants(self, module_name: str) -> bool:
        return module_name.startswith(TE) or module_name == FSDP2

    def on_import(self, module: Any) -> None:
        """Wraps what the module defines, before any other can import it."""
        self.log.guarded(self._watch_definitions, module)
        if module.__name__ == TE:
            self.log.guarded(self._watch_modules, module)

    def on_registration(self, owner: nn.Module, name: str, part: object) -> None:
        if torch.compiler.is_compiling() or self.log.calls_left <= 0:
            return
        if isinstance(part, nn.Parameter) and type(owner).__hash__ is object.__hash__:
            self.log.guarded(self.uses.on_parameter, owner, part)
        if type(part).__hash__ is object.__hash__ and isinstance(part, nn.Module):
            self.names.setdefault(part, name)

    def before_step(self, optimizer: Any, args: object, kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and self.layers and self.log.calls_left > 0:
            self.log.guarded(self._note_optimizer, optimizer, kwargs)

    def after_step(self, *_: object) -> None:
        """Several optimizers in a row make one step."""
        if not torch.compiler.is_compiling() and self.layers and self.in_a_step:
            if self.layers.called and self.steps_left > 0:
                self.log.guarded(self.log.write, {"step": True})
            self.layers.called.clear()
            self.steps_left, self.in_a_step = self.steps_left - 1, False

    def _note_optimizer(self, optimizer: Any, kwargs: dict[str, Any]) -> None:
        kinds = [k.__name__ for k in type(optimizer).__mro__ if k.__module__.startswith(TE)]
        if kinds:
            self.log.calls_left -= 1
            self.functions.on_optimizer(kinds[0], optimizer, kwargs)
        groups = optimizer.param_groups if "FusedAdam" in kinds else []
        self.uses.on_step({id(p) for group in groups for p in group["params"]})

    def _watch_definitions(self, module: Any) -> None:
        watch, uses, functions = self.log.watch, self.uses, self.functions
        gathered = partial(uses.add, uses.job, ["post_all_gather_processing"])
        watchers: dict[str, Callable[..., After | None]] = {
            "checkpoint": uses.on_checkpoint,
            "cast_master_weights_to_fp8": functions.on_master_cast,
            "quantize_master_weights": functions.on_master_cast,
            "post_all_gather_processing": lambda *_, **__: gathered(),
            "MultiTensorApply.__call__": functions.on_multi_tensor,
            "FP8GlobalStateManager.autocast_enter": uses.on_region,
            "FP8GlobalStateManager.fp8_autocast_enter": uses.on_region,
            "FSDPParamGroup.pre_forward": uses.on_fsdp2,
            "Float8Tensor._reset_caches": self._on_reset_caches,
        }
        for name, value in list(vars(module).items()):
            definition = value.__self__ if inspect.ismethod(value) else value
            if not (inspect.isfunction(definition) or inspect.isclass(definition)):
                continue
            if definition.__module__ != module.__name__:
                continue
            if name in FUNCTIONS:
                watch(module, name, functions.watcher(name, value), name)
            elif name in watchers:
                watch(module, name, watchers[name])
            for method in list(vars(value)) if inspect.isclass(value) else ():
                if watcher := watchers.get(f"{name}.{method}"):
                    watch(value, method, watcher)
                elif method == "clone" and issubclass(value, torch.Tensor):
                    watch(value, method, self._on_clone)

    def _watch_modules(self, te: Any) -> None:
        layers = self.layers = Layers(te, self.names)
        watch, uses = self.log.watch, self.uses
        kinds = {name: kind for name, kind in vars(te).items() if inspect.isclass(kind)}
        for home in ("attention", "attention.rope", "dot_product_attention.rope"):
            if rope := getattr(sys.modules.get(f"{TE}.{home}"), "RotaryPositionEmbedding", None):
                kinds[rope.__name__] = rope
        ops = [name for name in ("Sequential", *LINEAR_OPS) if hasattr(te.ops, name)]
        kinds |= {f"ops.{name}": getattr(te.ops, name) for name in ops}
        for name, kind in kinds.items():
            if issubclass(kind, nn.Module):
                signature = inspect.signature(kind.forward)
                watch(kind, "forward", partial(self._on_call, name, kind, signature), name)
                watch(kind, "state_dict", uses.on_state_dict)
                watch(kind, "_load_from_state_dict", uses.on_load)
                watch(kind, "__reduce_ex__", uses.on_pickling)
                watch(kind, "__setstate__", uses.on_unpickling)
        region, is_on = te.distributed.activation_recompute_forward, layers.state.is_fp8_enabled
        watch(region, "__enter__", lambda _: layers.checkpoints.append(is_on()))
        watch(region, "__exit__", lambda *_: layers.checkpoints.__delitem__(slice(-1, None)))
        watch(torch.autograd, "backward", self._on_backward)

    def _on_call(
        self, name: str, kind: type, signature: inspect.Signature, /, *args: Any, **kwargs: Any
    ) -> After | None:
        layers, log, module = self.layers, self.log, args[0]
        assert layers
        counted = self.steps_left > 0
        if not counted and module.training and not is_evaluating(module):
            log.calls_left = 0  # What follows the last step is noted up to the next one.
            return None
        log.calls_left -= 1
        try:
            bound = signature.bind(*args, **kwargs).arguments
        except TypeError:  # The call itself will say so.
            return None
        call = layers.read(name, kind, signature, bound)
        after_use = self.uses.on_call(call, layers)

        def after(result: object) -> None:
            if after_use:
                after_use(result)
            if isinstance(result, Exception):
                if not self.anything_returned:
                    log.write({"raised": f"{name} raised {type(result).__name__}"})
            elif counted:
                if not layers.called:
                    log.write({"switches": _switches()})
                self.in_a_step = self.anything_returned = True
                for entry in layers.entries(call):
                    log.write(entry)

        return after

    def _on_backward(self, tensors: object, *_: object, **__: object) -> None:
        assert self.layers
        nested = torch._C._current_graph_task_id() != -1
        if self.log.files and not (nested or self.layers.te.graph.is_graph_capturing()):
            self.in_a_step = True
            self.uses.on_backward()
            self.functions.on_backward(tensors)
            if self.steps_left <= 0:
                self.log.calls_left = 0

    def _on_reset_caches(self, tensor: torch.Tensor) -> None:
        if not _caller().startswith(TE) or _caller() == f"{TE}.tensor.utils":
            self.uses.raw_updated.add(id(tensor))

    def _on_clone(self, *_: object, **__: object) -> After | None:
        if _caller().startswith((TE, "torch.")):
            return None
        return lambda clone: self.uses.clones.__setitem__(clone, True)


def _caller() -> str:
    """The module whose code made the watched call."""
    frame: Any = inspect.currentframe()
    while (name := frame.f_globals.get("__name__", "")).startswith(__name__):
        frame = frame.f_back
    return name


def _switches() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("NVTE_")}


def _versions() -> dict[str, object]:
    """By the first use, the job has chosen its GPU, so that asking starts no other."""
    capability = sys.modules[f"{TE}.utils"].get_device_compute_capability()
    cublas = sys.modules["transformer_engine_torch"].get_cublasLt_version()
    versions = {
        "te": sys.modules["transformer_engine"].__version__,
        "torch": str(torch.__version__),
        "capability": ".".join(map(str, capability)),
        "cublas": f"{cublas // 10000}.{cublas // 100 % 100}",
    }
    return {"versions": versions, "switches": _switches()}

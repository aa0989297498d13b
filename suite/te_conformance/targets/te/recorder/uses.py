"""What a job does with each of its modules, in the words of `known_issues/words.py`."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .layers import Call, Layers, Options
from .log import After, Log

LINEAR_OPS = ("Linear", "BasicLinear", "GroupedLinear")
_OPS = "transformer_engine.pytorch.ops."
_NUMBERS = count()


def words_of(options: Options) -> set[str]:
    return {name if value is True else f"{name}:{value}" for name, value in options.items()}


def which_hold(conditions: Mapping[str, object]) -> set[str]:
    return {word for word, holds in conditions.items() if holds}


def is_quantized(tensor: Any) -> bool:
    return hasattr(getattr(tensor, "_local_tensor", tensor), "_quantizer")


@dataclass
class Use:
    """What is known about one module, one function, or the whole job."""

    of: str = ""
    """Empty until it is called."""
    recipes: list[str] = field(default_factory=list)
    words: set[str] = field(default_factory=set)
    last_pass: set[str] = field(default_factory=set)
    region: int = -1
    margins: set[object] = field(default_factory=set)
    number: int = field(default_factory=lambda: next(_NUMBERS))
    written: object = None


class Uses:
    def __init__(self, log: Log, first_entry: Callable[[], Options]) -> None:
        self.log, self.job, self.before_the_first = log, Use("job"), [first_entry]
        self.modules: weakref.WeakKeyDictionary[nn.Module, Use] = weakref.WeakKeyDictionary()
        # By the ids of parameters, since torch cannot swap one that has a weak reference.
        self.owners: dict[int, weakref.WeakSet[nn.Module]] = {}
        self.raw_updated: set[int] = set()
        self.clones = WeakIdKeyDictionary()
        self.checkpoints: list[set[str]] = []
        """The words of each open call of te.checkpoint."""
        self.devices: set[torch.device] = set()
        self.regions = self.backward_passes = 0

    def of(self, module: nn.Module) -> Use:
        if module not in self.modules:
            self.modules[module] = Use()
        return self.modules[module]

    def add(self, use: Use, words: Iterable[str]) -> None:
        use.words.update(words)
        if use.of and (state := (len(use.words), len(use.recipes))) != use.written:
            use.written, recipes = state, sorted(set(use.recipes)) or ["bf16"]
            entry = {"of": use.of, "recipes": recipes, "words": sorted(use.words)}
            self.log.write({"use": use.number} | entry)
            if self.before_the_first:
                self.log.write(self.before_the_first.pop()())

    def on_call(self, call: Call, layers: Layers) -> After | None:
        if call.recomputed:
            return None
        module, recipe = call.module, call.recipe
        words = words_of(call.unusual | call.uses) - {"no_grad", "inference_mode", "microbatches"}
        if layers.state.is_fp8_calibration():
            recipe, words = layers.open_recipe()[0], words | {"calibrating"}
        words |= words_of(call.options).union(*self.checkpoints) | _of_input(call.x)
        self.devices |= {call.x.device} if torch.is_tensor(call.x) else set()
        hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)
        words |= which_hold(
            {
                "checkpoint:nested": self.checkpoints[1:],
                "saved_tensor_hooks": hooks(True),
                "several_gpus": len(self.devices) > 1,
                "debug_features": getattr(
                    sys.modules.get("nvdlfw_inspect.api"), "DEBUG_MANAGER", None
                ),
            }
        )
        parts = {module: (call.name, _of_attention(call))}
        if call.name.startswith("ops."):
            parts = dict(_linear_ops(module))
        for part, (name, own) in parts.items():
            use = self.of(part)
            use.of = name
            own |= self._of_parameters(part, call.x) | words
            self.add(use, own | self._of_history(use, call, recipe, own))
        uses = [self.of(part) for part in parts]

        def after(result: Any) -> None:
            if call.name == "DotProductAttention":
                self.add(uses[0], _backend(layers.te))
            elif call.name.startswith("ops."):
                self.watch_gradient(result, uses)

        return after

    def watch_gradient(self, output: Any, uses: list[Use]) -> None:
        def note(gradient: torch.Tensor) -> None:
            for use in uses:
                self.add(use, which_hold({"gradient:strided": not gradient.is_contiguous()}))

        if type(output) is torch.Tensor and output.requires_grad:
            output.register_hook(lambda gradient: self.log.guarded(note, gradient))

    def _of_history(self, use: Use, call: Call, recipe: str | None, words: set[str]) -> set[str]:
        """The words that depend on the module's earlier passes."""
        evaluating, again = is_evaluating(call.module), "microbatches" in call.uses
        quantized = [name for name in use.recipes if name != "bf16"]
        attends = use.of == "DotProductAttention"  # Its caches do not depend on FP8.
        mode = "inference_mode" if torch.is_inference_mode_enabled() else "no_grad"
        first = not evaluating and "trained" not in use.words
        caches, has_cached = ("is_first_microbatch" in some for some in (words, use.words))
        repeated = use.region == self.regions and "make_graphed_callables" not in words
        changed = bool(recipe and quantized) and recipe != quantized[-1]
        use.margins |= {call.options.get("margin", 0)} if recipe == "delayed" else set()
        found = which_hold(
            {
                "trained": not evaluating,
                mode: evaluating and (recipe or attends),
                "cached_in_evaluation": evaluating and recipe and caches and not has_cached,
                "inference_mode:first": first and "inference_mode" in use.words,
                "no_grad:unquantized": not recipe,
                "unquantized_first": not recipe and not quantized,
                "microbatches": again and not (evaluating or "evaluation" in use.last_pass),
                "called_twice": recipe and not evaluating and repeated,
                "another_recipe": changed,
                "back_to_delayed": changed and recipe == "delayed" and recipe in quantized,
                "another_margin": len(use.margins) > 1,
            }
        )
        if (recipe or not evaluating) and use.recipes[-1:] != [recipe or "bf16"]:
            use.recipes.append(recipe or "bf16")
        use.last_pass = which_hold({"unquantized": not recipe, "evaluation": evaluating})
        use.region = self.regions
        return found

    def _of_parameters(self, module: Any, x: Any) -> set[str]:
        words, inside = set(), set(module.modules())
        for name, p in module.named_parameters(recurse=_kind(module) == "Linear"):
            if not p.numel():
                continue
            others = (owner for owner in self.owners.get(id(p), ()) if owner not in inside)
            main_grad = getattr(p, "main_grad", None)
            stale = id(p) in self.raw_updated and getattr(p, "_transpose_invalid", False)
            words |= {f"params_dtype:{str(p.dtype).removeprefix('torch.')}"} | which_hold(
                {
                    "tied_weights": any(p is q for o in others for q in o.parameters(False)),
                    "quantized_model_init": is_quantized(p),
                    "quantized_model_init:raw_update": stale,
                    "frozen:matrices": p.dim() == 2 and not p.requires_grad,
                    "frozen:vectors": p.dim() == 1 and not p.requires_grad,
                    "frozen:bias": "bias" in name and "norm" not in name and not p.requires_grad,
                    "trained_vectors": p.dim() == 1 and p.requires_grad,
                    "main_grad:narrow": main_grad is not None and main_grad.dtype == x.dtype,
                    "partial_tiles": p.dim() == 2 and p.shape[1] % 64,
                }
            )
        return words | which_hold({"tensor_parallel": getattr(module, "tp_size", 1) > 1})

    def on_parameter(self, owner: nn.Module, parameter: nn.Parameter) -> None:
        self.owners.setdefault(id(parameter), weakref.WeakSet()).add(owner)
        if any(kind.__module__.startswith("transformer_engine.") for kind in type(owner).__mro__):
            self.add(self.of(owner), which_hold({"device:meta": parameter.is_meta}))

    def on_checkpoint(self, function: object, *args: object, **kwargs: object) -> After:
        positional, named = (
            any(torch.is_tensor(value) and value.requires_grad for value in values)
            for values in (args, kwargs.values())
        )
        parts = function.modules() if isinstance(function, nn.Module) else ()
        homes = {k.__module__ for part in parts for k in type(part).__mro__}
        of_te = [home for home in homes if home.startswith("transformer_engine.")]
        only_ops = of_te and all(home.startswith(_OPS) for home in of_te)
        words = {"checkpoint:keywords": named and not positional}
        words |= {"use_reentrant:False": not kwargs.get("use_reentrant", True)}
        self.checkpoints.append(which_hold({**words, "checkpoint:of_ops_alone": only_ops}))
        return lambda _: self.checkpoints.__delitem__(-1)

    def on_region(self, *_: object, **__: object) -> None:
        self.regions += 1

    def on_state_dict(self, module: nn.Module, *_: object, **__: object) -> None:
        use = self.of(module)
        dropped = "unquantized" in use.last_pass and "delayed" in use.recipes
        self.add(use, which_hold({"state_dict": True, "state_dict:after_unquantized": dropped}))

    def on_load(self, module: nn.Module, state: Options, prefix: str, *_: object) -> None:
        use = self.of(module)
        recast = any(
            hasattr(p, "_local_tensor") and not is_quantized(state.get(prefix + name, p))
            for name, p in module.named_parameters(recurse=False)
            if p.dim() == 2
        )
        words = {"resume": f"{prefix}_extra_state" in state or _kind(module)}
        self.add(use, which_hold({**words, "resume:before_first_pass": recast and not use.of}))

    def on_pickling(self, module: nn.Module, *_: object) -> None:
        self.add(self.of(module), ["copied"])

    def on_unpickling(self, module: nn.Module, state: Options) -> None:
        trained = state.get("fp8_initialized") or state.get("_fp8_metas")
        self.add(self.of(module), ["deepcopy:after_training" if trained else "deepcopy"])

    def on_fsdp2(self, group: Any, *_: object) -> None:
        for shard in group.fsdp_params:
            self.add(self.of(shard._module_info.module), ["sharded"])
            if is_quantized(shard.sharded_param):
                words = {
                    "fsdp2": True,
                    "fsdp2:no_reshard": not group._reshard_after_forward,
                    "fsdp2:one_block": max(shard.sharded_size) <= 128,
                    "several_ranks": group.mesh_info.shard_mesh_size > 1,
                }
                self.add(self.of(shard._module_info.module), which_hold(words))

    def on_step(self, fused_adam_updates: set[int]) -> None:
        for module, use in list(self.modules.items()):
            trained = [p for p in module.parameters() if _is_trained(p)]
            moved = (
                hasattr(p, "main_grad") and (p.grad is None or p.grad is p.main_grad)
                for p in trained
            )
            words = {
                "FusedAdam": any(id(p) in fused_adam_updates for p in trained if is_quantized(p)),
                "main_grad": trained and all(moved),
                "no_grad:before_update": "evaluation" in use.last_pass,
            }
            self.add(use, which_hold(words))
        if self.clones:  # One that is converted and dropped at once does no harm.
            self.add(self.job, ["clone"])
        self.backward_passes = 0

    def on_backward(self) -> None:
        """Replays of graphs call no module, so only this shows their microbatches."""
        self.backward_passes += 1
        for module, use in list(self.modules.items()):
            if "make_graphed_callables" in use.words:
                fresh = any(p.grad is None for p in module.parameters() if _is_trained(p))
                words = {"microbatches": self.backward_passes > 1, "fresh_gradients": fresh}
                self.add(use, which_hold(words))


def is_evaluating(module: nn.Module) -> bool:
    """A reentrant checkpoint has no gradients either, but also switches forward-mode AD off."""
    if torch.is_inference_mode_enabled():
        return True
    return not torch.is_grad_enabled() and (torch._C._is_fwd_grad_enabled() or not module.training)


def _is_trained(parameter: nn.Parameter) -> bool:
    return parameter.requires_grad and parameter.numel() > 0


def _kind(module: object) -> str:
    """The name of its class in te.ops, if it has one."""
    return next((k.__name__ for k in type(module).__mro__ if k.__module__.startswith(_OPS)), "")


def _linear_ops(module: Any) -> Iterator[tuple[nn.Module, tuple[str, set[str]]]]:
    """A Sequential runs its operations without calling them."""
    ops = list(module) if _kind(module) == "Sequential" else [module]
    for index, op in enumerate(ops):
        if (kind := _kind(op)) not in LINEAR_OPS:
            continue
        around = [other for other in ops[max(0, index - 1) : index + 2] if other is not op]
        near = {_kind(other).replace("AddInPlace", "AddExtraInput") for other in around}
        wider = {_kind(other) for other in ops[max(0, index - 2) : index + 3]}
        inner = list(op.modules())
        stores = [part.wgrad_store for part in inner if getattr(part, "wgrad_store", None)]
        words = {
            "next_to:Quantize": "Quantize" in near,
            "next_to:AddExtraInput": "AddExtraInput" in near
            and any(getattr(o, "_in_place", _kind(o) == "AddInPlace") for o in around),
            "next_to:norm_or_activation": any(k.endswith(("Norm", "LU")) for k in wider),
            "activation:glu": any(k.endswith("GLU") for k in near),
            "bias:False": not any(p.dim() == 1 for p in op.parameters()),
            "fuse_wgrad_accumulation": any(
                getattr(part, "_accumulate_into_main_grad", False) for part in inner
            ),
            "delay_wgrad_compute": any(store.delay_wgrad_compute() for store in stores),
        }
        yield op, (f"ops.{kind}", which_hold(words))


def _of_input(x: Any) -> set[str]:
    if not torch.is_tensor(x):
        return set()
    return which_hold(
        {
            "input:2d": x.dim() == 2,
            "input:strided": not x.is_contiguous(),
            "partial_blocks": x.shape[:-1].numel() % 128,
            "2^31_elements": x.numel() >= 2**31,
            "other_gpu": x.is_cuda and x.device.index != torch.cuda.current_device(),
        }
    )


def _of_attention(call: Call) -> set[str]:
    if call.name not in ("DotProductAttention", "MultiheadAttention"):
        return set()
    given, module = call.arguments.get, call.module
    mask, layout = (given(n) or getattr(module, n) for n in ("attn_mask_type", "qkv_format"))
    lengths = given("max_seqlen_q") or 0, given("max_seqlen_kv") or 0
    if "key_layer" in call.arguments and layout != "thd":
        lengths = tuple(t.shape[layout.index("s")] for t in (call.x, call.arguments["key_layer"]))
    padded = given("cu_seqlens_q_padded")
    dtypes = {p.dtype for p in module.parameters() if p.numel()}
    words = {
        "more_queries_than_keys": lengths[0] > lengths[1],
        "context_parallel": getattr(module, "cp_group", None) is not None,
        "gaps": padded is not None and padded is not given("cu_seqlens_q"),
        "qk_norm:wider": len(dtypes) > 1 and "torch.autocast" not in call.uses,
    }
    return {f"attn_mask_type:{mask}", f"qkv_format:{layout}"} | which_hold(words)


def _backend(te: Any) -> set[str]:
    chosen = te.DotProductAttention.__init__.__globals__["_attention_backends"]
    return which_hold({f"backend:{n}": chosen[f"use_{n}_attention"] for n in ("fused", "unfused")})

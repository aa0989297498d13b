"""The `te` target. Only this package imports Transformer Engine."""

import importlib.util
import inspect
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any, get_args
from unittest import mock

import torch  # Before TE, whose core library needs the NCCL that torch loads.
from torch import Tensor, nn

from te_conformance import spec as specs
from te_conformance.machine.capabilities import release
from te_conformance.machine.description import TeInstall
from te_conformance.spec import Format, ModuleSpec, Operand, Recipe
from te_conformance.spec.layers import layer_of
from te_conformance.spec.options import OPS
from te_conformance.spec.te_names import RECIPE_CLASSES, recipe_call
from te_conformance.targets.base import (
    Cast,
    Copy,
    Missing,
    ScalingState,
    Work,
    Wrapper,
    dtype_of,
    load_weights,
)
from te_conformance.targets.te import (
    blocks,
    compat,
    debug,
    extra_state,
    kernels,
    layers,
    meta,
    parts,
    quantized,
    uses,
)
from te_conformance.targets.te.attention import attention_backend
from te_conformance.targets.te.configured import ConfiguredModule
from te_conformance.targets.te.operations import Operations

_SUPPORT_QUERIES = {"fp8": "is_fp8_available"} | {
    name: recipe.support_query for name, recipe in blocks.RECIPES.items()
}
NORMS_NEED_NVRTC = (2, 18)
"""From this release on, a default build compiles its norms at run time."""


def probe(has_gpu: bool) -> TeInstall:
    found = importlib.util.find_spec("transformer_engine")
    if found is None or found.origin is None:  # Uninstalling can leave an empty folder.
        return TeInstall()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Under `-W error` a warning would look like breakage.
            import_module("transformer_engine.pytorch")
        simulated = getattr(import_module("transformer_engine_torch"), "SIMULATED", False)
        refusals = _refusals() if has_gpu or simulated else {}
        version = import_module("transformer_engine").__version__
    except Exception as error:  # A broken install raises many exception types.
        return TeInstall(import_error=f"{type(error).__name__}: {error}")
    return TeInstall(version, None, refusals.pop("fp8", None), refusals, simulated)


def _refusals() -> dict[str, str]:
    """A recipe whose support query is gone has not been refused, and its checks run."""
    classes = import_module("transformer_engine.common.recipe")
    answers = {
        name: getattr(compat.state_manager(), query, lambda: (True, ""))()
        if hasattr(classes, RECIPE_CLASSES.get(name, "DelayedScaling"))
        else (False, "this release does not have it")
        for name, query in _SUPPORT_QUERIES.items()
    }
    return {name: reason for name, (available, reason) in answers.items() if not available}


def _with_fused_qkv(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    fused: dict[str, list[Tensor]] = {}
    for name, tensor in weights.items():  # Specs list query, key and value in that order.
        fused.setdefault(re.sub("query_|key_|value_", "", name), []).append(tensor)
    return {name: torch.cat(tensors) for name, tensors in fused.items()}


class TeTarget:
    name = "te"
    modules: frozenset[type] = frozenset(get_args(ModuleSpec))
    emulated: frozenset[str] = frozenset()

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.te = import_module("transformer_engine.pytorch")
        self.te_recipes = import_module("transformer_engine.common.recipe")
        self.version = release(import_module("transformer_engine").__version__)
        self.recipes = frozenset(
            n for n, kind in RECIPE_CLASSES.items() if hasattr(self.te_recipes, kind)
        )
        self.rolls_zero_amax = os.getenv("NVTE_UNFUSED_FP8_UPDATE") == "1"

    def build(
        self,
        spec: ModuleSpec,
        weights: Mapping[str, Tensor],
        stored_as: Recipe | None = None,
        **options: object,
    ) -> nn.Module:
        if isinstance(spec, specs.Attention):
            return layers.AttentionOfOneInput(spec)
        dtype = "dtype" if isinstance(spec, specs.Norm) else "params_dtype"
        options |= {dtype: dtype_of(weights), "device": self.device}
        if stored_as and isinstance(spec, specs.TransformerLayer):  # TE cannot split an FP8 weight.
            options |= {"fuse_qkv_params": True, "qkv_weight_interleaved": False}
            weights = _with_fused_qkv(weights)
        with self.storing(stored_as):
            module = layers.build(layer_of(spec), **options)
        return load_weights(module, weights)

    def autocast(self, recipe: Recipe | None) -> AbstractContextManager[object]:
        return compat.autocast(self._recipe(recipe)) if recipe else nullcontext()

    def amp(self, dtype: torch.dtype) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, dtype)

    def cast(self, x: Tensor, format: Format, scale: Tensor | None = None) -> Cast:
        quantizer = self._quantizer(format, scale)
        fp8 = quantizer(x)
        # From Blackwell on, GEMMs need no transposed copy and TE makes none.
        transposed = () if fp8._transpose is None else (fp8._transpose.T,)
        amax = None if scale is None else quantizer.amax.reshape(())
        return Cast((fp8._data, *transposed), fp8._scale_inv.reshape(()), amax)

    def cast_blocks(self, x: Tensor, recipe: Recipe, operand: Operand) -> blocks.Copies:
        return blocks.RECIPES[recipe.scaling].cast(x, operand, False)

    def cast_swizzled(self, x: Tensor, recipe: Recipe, operand: Operand) -> blocks.Copies:
        return blocks.RECIPES[recipe.scaling].cast(x, operand, True)

    def decode_mxfp8(self, codes: Tensor, scale_codes: Tensor) -> Tensor:
        return blocks.decode_mxfp8(codes, scale_codes)

    def gemm(
        self, a: Tensor, b: Tensor, formats: tuple[Format, Format] | None, fast: bool = False
    ) -> Callable[[], Tensor]:
        general_gemm = import_module("transformer_engine.pytorch.cpp_extensions").general_gemm
        options: dict[str, object] = {"out_dtype": a.dtype, "use_split_accumulator": not fast}
        if "workspace" in inspect.signature(general_gemm).parameters:
            base = import_module("transformer_engine.pytorch.module.base")
            options["workspace"] = base.get_workspace()
        if formats:
            one = torch.ones(1, device=self.device)
            a, b = self._quantizer(formats[0], one)(a), self._quantizer(formats[1], one)(b)
        return lambda: general_gemm(b, a, **options)[0]

    def scaling_state(self, module: nn.Module) -> dict[str, ScalingState]:
        return meta.scaling_state(module, self.version)

    def restore(self, module: nn.Module, state: Mapping[str, Any]) -> None:
        # Newer TE refuses pickled extra state by default. The suite loads only its own files.
        with mock.patch.dict(os.environ, NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE="1"):
            module.load_state_dict(state)

    def weight_bytes(self, module: nn.Module) -> int:
        stored = (
            copy
            for p in module.parameters()
            for copy in ((p._data, p._transpose) if hasattr(p, "_transpose") else (p,))  # type: ignore[attr-defined]
        )
        return sum(copy.nbytes for copy in stored if copy is not None)

    def reset(self) -> None:
        compat.state_manager().reset()
        uses.forget_recompute()
        uses.forget_process_groups()

    @staticmethod
    def active_recipe() -> Recipe | None:
        """The scaling and format of the enclosing autocast."""
        state = compat.state_manager()
        return meta.described(state.get_fp8_recipe()) if state.is_fp8_enabled() else None

    def suspended(self) -> AbstractContextManager[object]:
        """Disables an enclosing FP8 autocast, which `autocast(None)` does not."""
        return compat.autocast(enabled=False)

    def calibrating(self, recipe: Recipe) -> AbstractContextManager[object]:
        return compat.autocast(self._recipe(recipe), enabled=False, calibrating=True)

    def checkpoint(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return self.te.checkpoint(function, *args, **kwargs)

    def configure(self, module: str, arguments: Mapping[str, Any]) -> nn.Module:
        return (Operations if module in OPS else ConfiguredModule)(module, dict(arguments))

    def part(self, name: str, *arguments: str) -> Any:
        return parts.find(name, *arguments)

    def has(self, name: str) -> bool:
        return parts.is_importable(name)

    def attention_backend(self, backend: str) -> AbstractContextManager[object]:
        return attention_backend(backend)

    def quantized(self, x: Tensor, recipe: Recipe, columnwise: bool = False) -> Tensor:
        self._recipe(recipe)  # It says so if TE lacks the recipe.
        if recipe.blocks and self.version < (2, 3):  # TE would hand its kernel a null pointer.
            raise Missing("moe_permute of block-scaled tokens")
        return quantized.cast(x, recipe, columnwise)

    def around_kernels(self, wrapper: Wrapper) -> AbstractContextManager[object]:
        return kernels.wrapped(wrapper)

    def copies(self) -> AbstractContextManager[list[Copy]]:
        return kernels.copies()

    def poisoned_workspaces(self) -> AbstractContextManager[object]:
        return kernels.wrapped(kernels.poisoning_workspaces)

    def logging(self, statistics: Sequence[str]) -> AbstractContextManager[dict[str, float]]:
        return debug.logging(statistics)

    def foreign_content(self, state: Mapping[str, Any]) -> str | None:
        return extra_state.foreign_content(state)

    def repeatable(self, switches: Mapping[str, str]) -> AbstractContextManager[object]:
        return uses.repeatable(switches)

    def overwrite_bytes(self, parameter: Tensor, values: Tensor) -> None:
        uses.overwrite_bytes(parameter, values)

    def graphed(
        self,
        modules: Sequence[nn.Module],
        samples: Sequence[Tensor],
        recipe: Recipe | None,
        cached: bool,
    ) -> None:
        uses.graphed(modules, samples, recipe and self._recipe(recipe), cached)

    def pipelined(
        self,
        modules: Sequence[nn.Module],
        samples: Sequence[Tensor],
        recipe: Recipe | None,
        cached: bool,
    ) -> Sequence[Callable[..., Tensor]]:
        return uses.pipelined(modules, samples, recipe and self._recipe(recipe), cached)

    def offloading(
        self, layers: int
    ) -> tuple[AbstractContextManager[object], Callable[[Tensor], Tensor]]:
        return self.te.get_cpu_offload_context(True, layers - 1, layers, offload_weights=False)

    def counting(self, weights: Sequence[Tensor]) -> AbstractContextManager[Work]:
        return uses.counting(compat.state_manager(), weights)

    def _recipe(self, recipe: Recipe) -> object:
        name, options = recipe_call(recipe)
        if recipe.scaling not in self.recipes:
            raise Missing(name)
        kind = getattr(self.te_recipes, name)
        for name in sorted(options.keys() - kind.__dataclass_fields__):  # TE would ignore it.
            raise Missing(f"{kind.__name__}({name})")
        return kind(fp8_format=self.te_recipes.Format[recipe.format], **options)

    def storing(self, recipe: Recipe | None, **options: bool) -> AbstractContextManager[object]:
        if recipe is None:
            return nullcontext()
        return parts.find(compat.model_init_name(), *options)(
            recipe=self._recipe(recipe), **options
        )

    def _quantizer(self, format: Format, scale: Tensor | None) -> Any:
        tensors = import_module("transformer_engine.pytorch.tensor.float8_tensor")
        dtype = getattr(import_module("transformer_engine_torch").DType, f"kFloat8{format}")
        if scale is None:
            return tensors.Float8CurrentScalingQuantizer(dtype, self.device)
        return tensors.Float8Quantizer(scale.reshape(1), torch.zeros(1, device=self.device), dtype)

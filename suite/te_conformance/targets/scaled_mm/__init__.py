"""The `torch` target: TE's modules and recipes in plain PyTorch, on `torch._scaled_mm`."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from te_conformance.spec import Format, ModuleSpec, Operand, Recipe
from te_conformance.targets.base import BlockCast, Cast, ScalingState, dtype_of, load_weights
from te_conformance.targets.scaled_mm import block_gemm, blocks, casts, linear, modules


class TorchTarget:
    name = "torch"
    modules: frozenset[type] = frozenset(modules.BY_SPEC)
    recipes = frozenset({"delayed", "current", *blocks.WIDTHS})
    rolls_zero_amax = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.emulated = frozenset(r for r in blocks.WIDTHS if not block_gemm.has_kernel(r, device))

    def build(
        self, spec: ModuleSpec, weights: Mapping[str, Tensor], stored_as: Recipe | None = None
    ) -> nn.Module:
        with self.device:
            module = modules.BY_SPEC[type(spec)](spec).to(dtype_of(weights))
        load_weights(module, weights)
        if stored_as:
            modules.store_in_fp8(module, stored_as)
        return module

    def autocast(self, recipe: Recipe | None) -> AbstractContextManager[object]:
        return linear.autocast(recipe)

    def amp(self, dtype: torch.dtype) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, dtype)

    def cast(self, x: Tensor, format: Format, scale: Tensor | None = None) -> Cast:
        amax = casts.amax_of(x)
        fp8 = casts.cast(x, format, casts.current_scale(amax, format) if scale is None else scale)
        copies = (fp8.data, fp8.transposed().data.T)
        return Cast(tuple(copy.view(torch.uint8) for copy in copies), fp8.scale_inv, amax)

    def cast_blocks(
        self, x: Tensor, recipe: Recipe, operand: Operand
    ) -> tuple[BlockCast, BlockCast]:
        rows, columns = (blocks.cast(x, recipe, operand, c).unpacked() for c in (False, True))
        return rows, columns

    def decode_mxfp8(self, codes: Tensor, scale_codes: Tensor) -> Tensor:
        scales = scale_codes.view(torch.float8_e8m0fnu).float().repeat_interleave(32, -1)
        return codes.view(torch.float8_e4m3fn).float() * scales

    def gemm(
        self, a: Tensor, b: Tensor, formats: tuple[Format, Format] | None, fast: bool = False
    ) -> Callable[[], Tensor]:
        if formats is None:
            return lambda: linear.unquantized(a, b)
        one, dtype = torch.ones((), device=self.device), a.dtype
        a8, b8 = casts.cast(a, formats[0], one), casts.cast(b, formats[1], one)
        return lambda: linear.scaled_mm(a8, b8, dtype, fast=fast)

    def scaling_state(self, module: nn.Module) -> dict[str, ScalingState]:
        return {
            name.replace("gemm.", ""): ScalingState(caster.scale, caster.history)
            for name, caster in module.named_modules()
            if isinstance(caster, casts.Caster) and len(caster.history)
        }

    def restore(self, module: nn.Module, state: Mapping[str, Any]) -> None:
        module.load_state_dict(state)

    def weight_bytes(self, module: nn.Module) -> int:
        return sum(parameter.nbytes for parameter in module.parameters())

    def reset(self) -> None:
        """All state lives in the modules."""

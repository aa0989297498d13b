"""The protocol that every target implements, and protocols for optional features."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from te_conformance.spec import Format, ModuleSpec, Operand, Recipe


@dataclass(frozen=True)
class Cast:
    """An FP8 tensor as the target stored it."""

    copies: tuple[Tensor, ...]
    """The uint8 codes of each stored copy, all in the input's orientation."""
    scale_inv: Tensor
    amax: Tensor | None
    """The amax recorded for the next step, if the cast was given a scale."""


class BlockCast(NamedTuple):
    """One copy of a block-scaled matrix, with its blocks along the last axis."""

    elements: Tensor
    scales: Tensor
    """The float64 dequantization scale of each element."""


class Missing(Exception):
    """TE lacks a name or an argument. That skips a check only where it is listed as unsupported."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name

    def __str__(self) -> str:
        return f"this TE lacks {self.name}"


class Declined(Exception):
    """TE's own selector has no attention backend for a call on this machine. The check skips."""


Slots = dict[str, list[tuple[nn.Module, str]]]
"""For each weight or bias, the modules and attributes that hold its parts."""


@dataclass
class Work:
    """How often a library did what costs time and changes no result when it is repeated."""

    weight_casts: int = 0
    scale_updates: dict[str, int] = field(default_factory=lambda: {"forward": 0, "backward": 0})


@dataclass
class Copy:
    """One of the two copies of a quantized tensor."""

    origin: str
    read: bool = False


Wrapper = Callable[..., Any]
"""Takes the name of a compiled function, the function and its arguments, and calls it."""


@dataclass(frozen=True)
class ScalingState:
    """One operand's delayed scaling. `history[0]` is the step in progress, `[-1]` the last one."""

    scale: Tensor
    history: Tensor


class Target(Protocol):
    name: str
    device: torch.device
    modules: frozenset[type]
    """The spec types that it can build."""
    recipes: frozenset[str]
    emulated: frozenset[str]
    """Recipes that it emulates for lack of a native kernel."""
    rolls_zero_amax: bool
    """Whether delayed scaling records a zero amax in the history."""

    def build(
        self, spec: ModuleSpec, weights: Mapping[str, Tensor], stored_as: Recipe | None = None
    ) -> nn.Module:
        """A module holding `weights` in their dtype, or its matrices in FP8 if `stored_as`."""

    def autocast(self, recipe: Recipe | None) -> AbstractContextManager[object]:
        """Runs forward passes under `recipe`. Backward passes belong outside."""

    def scaling_state(self, module: nn.Module) -> dict[str, ScalingState]:
        """Live delayed-scaling state by operand, such as `layernorm_mlp.fc1_input`."""

    def restore(self, module: nn.Module, state: Mapping[str, Any]) -> None:
        """Loads what `module.state_dict()` gave."""

    def reset(self) -> None:
        """Resets global FP8 state. Modules built earlier must not be used again."""


@runtime_checkable
class Casts(Target, Protocol):
    def cast(self, x: Tensor, format: Format, scale: Tensor | None = None) -> Cast:
        """Casts a matrix with `scale`, or with current scaling if there is none."""


@runtime_checkable
class Gemms(Target, Protocol):
    def gemm(
        self, a: Tensor, b: Tensor, formats: tuple[Format, Format] | None, fast: bool = False
    ) -> Callable[[], Tensor]:
        """Casts once, at scale 1; each call of the result computes `a @ b.T` in `a`'s dtype."""


@runtime_checkable
class Fp8Weights(Target, Protocol):
    """A target whose `build` supports `stored_as`."""

    def weight_bytes(self, module: nn.Module) -> int:
        """The memory that the parameters really occupy."""


@runtime_checkable
class Amp(Target, Protocol):
    def amp(self, dtype: torch.dtype) -> AbstractContextManager[object]:
        """Makes modules with FP32 parameters compute in `dtype`."""


class BlockCasts(Target, Protocol):
    def cast_blocks(
        self, x: Tensor, recipe: Recipe, operand: Operand
    ) -> tuple[BlockCast, BlockCast]:
        """The row-wise copy of a matrix, and the column-wise one as a cast of its transpose."""

    def decode_mxfp8(self, codes: Tensor, scale_codes: Tensor) -> Tensor:
        """Dequantizes E4M3 bytes, with one E8M0 byte for every 32, to FP32."""


class SwizzledCasts(Target, Protocol):
    def cast_swizzled(
        self, x: Tensor, recipe: Recipe, operand: Operand
    ) -> tuple[BlockCast, BlockCast]:
        """Like `cast_blocks`, but with the kernels that write swizzled scales for cuBLAS."""


class Recompute(Target, Protocol):
    def checkpoint(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """As `te.checkpoint`."""


@runtime_checkable
class Configurable(Recompute, Protocol):
    """A target that runs the rows of the grid."""

    def configure(self, module: str, arguments: Mapping[str, Any]) -> nn.Module:
        """Its `forward` gives a list of outputs, and its `slots()` the `Slots` of its weights."""

    def repeatable(self, switches: Mapping[str, str]) -> AbstractContextManager[object]:
        """Sets these switches, and avoids kernels whose bits can differ between equal calls."""

    def storing(self, recipe: Recipe | None, **options: bool) -> AbstractContextManager[object]:
        """Modules built inside keep their matrices quantized. `options` go to TE."""

    def overwrite_bytes(self, parameter: Tensor, values: Tensor) -> None:
        """Replaces an FP8 parameter's storage, as a distributed optimizer's all-gather does."""

    def graphed(
        self,
        modules: Sequence[nn.Module],
        samples: Sequence[Tensor],
        recipe: Recipe | None,
        cached: bool,
    ) -> None:
        """Replaces the modules' passes with CUDA graphs. If `cached`, these skip weight casts."""

    def offloading(
        self, layers: int
    ) -> tuple[AbstractContextManager[object], Callable[[Tensor], Tensor]]:
        """A context for each layer's forward pass, and a function for each layer's output."""

    def counting(self, weights: Sequence[Tensor]) -> AbstractContextManager[Work]:
        """Counts the scale updates, and the casts of these weights."""


@runtime_checkable
class Parts(Configurable, Protocol):
    """A target that offers the parts of TE which trainers assemble themselves."""

    def part(self, name: str, *arguments: str) -> Any:
        """A public function or class. `Missing` if it, or one of its `arguments`, is absent."""

    def has(self, name: str) -> bool:
        """Whether a name such as `graph.set_capture_end` can be imported from just that place."""

    def attention_backend(self, backend: str) -> AbstractContextManager[object]:
        """Attention runs on this backend only. `Declined` if TE finds a call unfit for it."""

    def quantized(self, x: Tensor, recipe: Recipe, columnwise: bool = False) -> Tensor:
        """Tokens in a quantized tensor of the library's, with or without a column-wise copy."""

    def pipelined(
        self,
        modules: Sequence[nn.Module],
        samples: Sequence[Tensor],
        recipe: Recipe | None,
        cached: bool,
    ) -> Sequence[Callable[..., Tensor]]:
        """A graph for each microbatch and module, captured with all forward passes first."""

    def around_kernels(self, wrapper: Wrapper) -> AbstractContextManager[object]:
        """Every call into the library's compiled part goes through `wrapper`."""

    def copies(self) -> AbstractContextManager[list[Copy]]:
        """Lists the quantized copies that are made, and whether a GEMM then reads them."""

    def poisoned_workspaces(self) -> AbstractContextManager[object]:
        """Each GEMM finds its workspace filled with 0xFF."""

    def logging(self, statistics: Sequence[str]) -> AbstractContextManager[dict[str, float]]:
        """Modules built inside log these. At its end, they are there by `LAYER_TENSOR_NAME`."""

    def foreign_content(self, state: Mapping[str, Any]) -> str | None:
        """What a `state_dict` holds that the library never stores there, and might run."""


class Calibration(Target, Protocol):
    def calibrating(self, recipe: Recipe) -> AbstractContextManager[object]:
        """Records amax without quantizing."""


class TeOptions(Target, Protocol):
    def build(
        self,
        spec: ModuleSpec,
        weights: Mapping[str, Tensor],
        stored_as: Recipe | None = None,
        **options: object,
    ) -> nn.Module:
        """`options` go to TE's constructor."""


def lacking(target: Target, needs: Iterable[type | str]) -> list[str]:
    """Which of these kinds of spec, recipe names and protocols the target does not offer."""

    def offers(need: type | str) -> bool:
        if isinstance(need, str):
            return need in target.recipes
        return need in target.modules if issubclass(need, ModuleSpec) else isinstance(target, need)

    return sorted({getattr(need, "__name__", str(need)) for need in needs if not offers(need)})


def dtype_of(weights: Mapping[str, Tensor]) -> torch.dtype:
    return next((weight.dtype for weight in weights.values()), torch.float32)


def load_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """Fills every parameter. An absent bias is an empty parameter in TE."""
    parameters = {name: p for name, p in module.named_parameters() if p.numel()}
    if parameters.keys() != weights.keys():
        raise ValueError(f"the module has parameters {sorted(parameters)}, not {sorted(weights)}")
    with torch.no_grad():
        for name, parameter in parameters.items():
            parameter.copy_(weights[name].to(parameter.device))
    return module

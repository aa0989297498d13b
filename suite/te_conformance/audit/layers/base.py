"""A layer: a module that owns GEMMs, all of which run in one precision."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_conformance.spec import PRECISIONS, PrecisionName
from te_conformance.store.plans import Kind
from te_conformance.targets.scaled_mm.linear import unquantized
from te_conformance.targets.te import meta


class Call(NamedTuple):
    """A layer's arguments, whether they came by position or by name."""

    x: Tensor
    groups: list[int]
    """How many rows each group of a grouped layer gets. Other layers have one group."""
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = {}


Tensors = dict[str, Tensor]
Operands = tuple[Tensors, Callable[[Tensor], Tensors]]
"""The forward operands, and a function from the output's gradient to the backward ones."""
Multiply = Callable[[str, Call], Any]
"""Runs the GEMM of that name."""


@dataclass(frozen=True)
class Layer:
    """By default, one GEMM on `weight`, or a grouped one on `weight0`, `weight1` and so on."""

    name: str
    module: Any
    kind: Kind
    library: str | None = None
    """The target that implements this module, if any."""

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    @property
    def grouped(self) -> bool:
        return hasattr(self.module, "weight0")

    @property
    def gemms(self) -> list[str]:
        return [""]

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        rest, named = list(args), dict(kwargs)
        x = rest.pop(0) if rest else named.pop(next(k for k in named if _is_float(named[k])))
        if not self.grouped:
            return Call(x, [x.shape[:-1].numel()], rest, named)
        groups = rest.pop(0) if rest else named.pop("m_splits")
        return Call(x, torch.as_tensor(groups).tolist(), rest, named)

    def weights(self) -> Tensors:
        """Each `[out, in]` matrix, by the prefix of its operands' names."""
        if not self.grouped:
            return {"": self.module.weight}
        present = takewhile(lambda i: hasattr(self.module, f"weight{i}"), count())
        return {f"group{i}_": getattr(self.module, f"weight{i}") for i in present}

    def parameters(self, gemm: str) -> Tensors:
        """A GEMM's weights and biases, under the names that TE's modules have for them."""
        found = {}
        for i, weight in enumerate(self.weights().values()):
            suffix = str(i) if self.grouped else ""
            found[f"weight{suffix}"] = weight
            if (bias := getattr(self.module, f"bias{suffix}", None)) is not None:
                found[f"bias{suffix}"] = bias
        return found

    def forward(self, call: Call, multiply: Multiply) -> Any:
        """What the module computes, with its GEMMs left to `multiply`."""
        return multiply("", call)

    def operands(self, call: Call) -> Operands:
        weights = self.weights()
        inputs = by_group(list(weights), call.groups, "input", call.x)
        used = {f"{p}weight": values(w) for p, w in weights.items() if f"{p}input" in inputs}
        return inputs | used, partial(by_group, list(weights), call.groups, "gradient")

    def flops(self, call: Call) -> int:
        """The FLOPs of the forward GEMMs."""
        weights = sum(weight.numel() for weight in self.weights().values())
        return 2 * sum(call.groups) * weights // len(call.groups)

    def exposed(self) -> AbstractContextManager[object]:
        """Makes the model call the module itself, so that hooks and a replaced `forward` run."""
        return nullcontext()

    def why_not(self, precision: PrecisionName) -> str | None:
        side = multiple(precision)
        for weight in self.weights().values():
            if weight.shape[0] % side or weight.shape[1] % side:
                shape = " x ".join(map(str, weight.shape))
                gemms = "MXFP8" if precision == "mxfp8" else "FP8"
                return f"its weight is {shape}, and {gemms} GEMMs need multiples of {side}"
        return None

    def why_fixed(self) -> str | None:
        """Why the audit cannot change this layer's precision, or None."""
        if not hasattr(self.module.forward, "engine") and "forward" in vars(self.module):
            return "its forward has been replaced"
        if any(w.dtype.itemsize == 1 or meta.is_quantized(w) for w in self.weights().values()):
            return "its weight is stored quantized"
        return None


def multiple(precision: PrecisionName) -> int:
    """What CUDA's GEMMs, forward and backward, need every dimension to be divisible by."""
    return 32 if precision == "mxfp8" else 16 if PRECISIONS[precision].recipe else 1


def by_group(prefixes: Sequence[str], groups: list[int], operand: str, x: Tensor) -> Tensors:
    """Each group's rows. Groups without rows are left out."""
    parts = values(x).flatten(0, -2).split(groups) if len(groups) > 1 else [values(x)]
    return {p + operand: part for p, part in zip(prefixes, parts, strict=True) if part.numel()}


def values(x: Tensor) -> Tensor:
    return x.dequantize() if meta.is_quantized(x) else x.detach()


def multiply_unquantized(parameters: Mapping[str, Tensor], call: Call) -> Tensor:
    if "weight" in parameters:
        return unquantized(call.x, parameters["weight"], parameters.get("bias"))
    parts = enumerate(call.x.flatten(0, -2).split(call.groups))
    ys = [unquantized(x, parameters[f"weight{i}"], parameters.get(f"bias{i}")) for i, x in parts]
    return torch.cat(ys).unflatten(0, call.x.shape[:-1])


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()

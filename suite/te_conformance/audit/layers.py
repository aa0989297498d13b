"""Finds a model's layers: the modules that own GEMMs, each of which runs in one precision."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from te_conformance.audit.errors import AuditError
from te_conformance.audit.libraries import library_of

MULTIPLE = 16  # CUDA's FP8 GEMMs (forward and backward) need dimensions divisible by this.
_KNOWN_FORWARDS = ("torch.nn.modules.linear", "transformers.pytorch_utils", "torchao.float8.")


class Call(NamedTuple):
    """A layer's arguments, whether they came by position or by name."""

    x: Tensor
    groups: list[int]
    """How many rows each group of a grouped layer gets. Other layers have one group."""
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


@dataclass(frozen=True)
class Layer:
    name: str
    module: Any
    library: str | None
    """The target that implements this module. None for a plain linear layer."""

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    @property
    def grouped(self) -> bool:
        return self.library is not None and hasattr(self.module, "weight0")

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        rest, named = list(args), dict(kwargs)
        x = rest.pop(0) if rest else named.pop(next(k for k in named if _is_float(named[k])))
        if not self.grouped:
            return Call(x, [x.shape[:-1].numel()], rest, named)
        groups = rest.pop(0) if rest else named.pop("m_splits")
        return Call(x, torch.as_tensor(groups).tolist(), rest, named)

    def weights(self) -> dict[str, Tensor]:
        """Each GEMM's `[out, in]` matrix, by the prefix of its operands' names."""
        module = self.module
        if self.library is None:
            return {"": module.weight.T if _is_conv1d(module) else module.weight}
        if hasattr(module, "fc1_weight"):
            return {"fc1_": module.fc1_weight, "fc2_": module.fc2_weight}
        if self.grouped:
            present = takewhile(lambda i: hasattr(module, f"weight{i}"), count())
            return {f"group{i}_": getattr(module, f"weight{i}") for i in present}
        parts = [p for p in module.parameters(recurse=False) if p.dim() == 2]
        return {"": parts[0] if len(parts) == 1 else torch.cat(parts)}  # Query, key and value.

    def why_not_fp8(self) -> str | None:
        for weight in self.weights().values():
            if any(side % MULTIPLE for side in weight.shape):
                shape = " x ".join(map(str, weight.shape))
                return f"its weight is {shape}, and FP8 GEMMs need multiples of {MULTIPLE}"
        return None

    def why_fixed(self) -> str | None:
        """Why the audit cannot change this layer's precision, or None."""
        forward = type(self.module).forward
        if self.library is None and not forward.__module__.startswith(_KNOWN_FORWARDS):
            return f"{type(self.module).__name__} has a forward of its own"
        if not hasattr(self.module.forward, "engine") and "forward" in vars(self.module):
            return "its forward has been replaced"
        if any(map(is_quantized, self.weights().values())):
            return "its weight is stored quantized"
        return None


def find(model: nn.Module) -> dict[str, Layer]:
    if not isinstance(model, nn.Module):
        raise AuditError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    layers = {
        name: Layer(name, module, library)
        for name, module in model.named_modules()
        if (library := library_of(module)) or isinstance(module, nn.Linear) or _is_conv1d(module)
    }
    if not layers:
        raise AuditError(f"{type(model).__name__} has no linear layer that the audit knows")
    return layers


def main_output(output: Any) -> Tensor:
    """The first output. TE's layers may also return a bias or the norm's output."""
    return output if isinstance(output, Tensor) else output[0]


def is_quantized(x: Tensor) -> bool:
    return x.dtype.itemsize == 1 or hasattr(x, "_quantizer")


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _is_conv1d(module: nn.Module) -> bool:
    """Hugging Face's linear layer with a transposed weight."""
    return hasattr(module, "nf") and any(k.__name__ == "Conv1D" for k in type(module).__mro__)

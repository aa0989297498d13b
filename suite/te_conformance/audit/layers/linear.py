"""Layers with one GEMM, or one grouped GEMM, and nothing else."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import nn

from te_conformance.audit.layers.base import Call, Layer, Operands, Tensors
from te_conformance.targets.te import fusible

_KNOWN_FORWARDS = (
    "torch.nn.modules.linear",
    "transformers.pytorch_utils",
    "torchao.float8.",
    "transformer_engine.pytorch.ops.",
)


class Linear(Layer):
    """`nn.Linear`, or Hugging Face's `Conv1D`, whose weight is transposed."""

    def weights(self) -> Tensors:
        return {"": self.module.weight.T} if self.kind == "Conv1D" else super().weights()

    def why_fixed(self) -> str | None:
        if not type(self.module).forward.__module__.startswith(_KNOWN_FORWARDS):
            return f"{type(self.module).__name__} has a forward of its own"
        return super().why_fixed()


@dataclass(frozen=True)
class Operation(Linear):
    """A linear operation of te.ops."""

    sequential: nn.Module | None = None
    """The `te.ops.Sequential` that holds it."""

    def exposed(self) -> AbstractContextManager[object]:
        if self.sequential is None or fusible.why_inseparable(self.sequential):
            return nullcontext()
        return fusible.unfused(self.sequential)

    def why_fixed(self) -> str | None:
        inseparable = self.sequential is not None and fusible.why_inseparable(self.sequential)
        return inseparable or fusible.extra_work(self.module) or super().why_fixed()


class Router(Layer):
    """The gate of a mixture of experts, which multiplies and then picks in one `forward`."""

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        x = super().call(args, kwargs).x
        return Call(x, [x.numel() // self.module.weight.shape[1]])

    def operands(self, call: Call) -> Operands:
        return super().operands(call)[0], lambda _: {}  # Its outputs need not be the GEMM's.

    def why_fixed(self) -> str:
        return "it is a router, whose GEMM has no module of its own"

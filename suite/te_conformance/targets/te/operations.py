"""Chains of `te.ops` from the arguments of a row of the grid, for TE's fuser to combine."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from te_conformance.machine.capabilities import release
from te_conformance.spec.operations import Chain, Operation
from te_conformance.targets.base import Missing, Slots
from te_conformance.targets.te.configured import tracker
from te_conformance.targets.te.layers import require_arguments


class Operations(nn.Module):
    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        super().__init__()
        if "get_rng_state_tracker" in arguments:
            arguments["get_rng_state_tracker"] = tracker()
        self.arguments, self.named, chain = arguments, Slots(), Chain(name, arguments)
        self.widening = chain.widening
        self.inner = _make("Sequential", *map(self.operation, chain.steps()))

    def operation(self, step: Operation) -> Any:
        operation = _make(step.kind, *step.args, **step.options)
        groups = ["", *map(str, range(self.arguments.get("num_gemms", 0)))]
        for attribute in (kind + group for kind in ("weight", "bias") for group in groups):
            if getattr(operation, attribute, None) is not None:
                self.named[f"{step.prefix}{attribute}"] = [(operation, attribute)]
        return operation

    def forward(self, x: Tensor, m_splits: list[int] | None = None) -> list[Tensor]:
        if m_splits:
            y = self.inner(x.flatten(0, -2), torch.tensor(m_splits, device=x.device))
            return [y.unflatten(0, x.shape[:-1])]
        extras = [x.tile(self.widening)] if self.arguments.get("AddExtraInput") else []
        outputs = self.inner(x, *extras)
        y, *rest = outputs if isinstance(outputs, tuple) else [outputs]
        # In place, TE adds to the extra output's gradient, so that gets a buffer of its own.
        return [y, *(extra * 1 for extra in rest)]

    def slots(self) -> Slots:
        return self.named

    def backward_dw(self) -> None:
        self.inner[0].backward_dw()


def _make(name: str, *args: object, **options: object) -> Any:
    kind = getattr(import_module("transformer_engine.pytorch").ops, name, None)
    if kind is None:
        raise Missing(f"ops.{name}")
    if release(import_module("transformer_engine").__version__) < (2, 7):  # It was the only way.
        options.pop("in_place", None)
    require_arguments(f"ops.{name}", kind.__init__, options)
    return kind(*args, **options)

"""Gives TE's modules the outputs and the weight slots that a row of the grid expects."""

import re
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from te_conformance.spec.layers import Layer
from te_conformance.spec.te_names import spelled
from te_conformance.targets.base import Missing, Slots
from te_conformance.targets.te.layers import build, parameters_of, require_arguments

_TRACKED_STREAM = "model-parallel-rng"


def tracker() -> Callable[[], object]:
    states = import_module("transformer_engine.pytorch").CudaRNGStatesTracker()
    states.add(_TRACKED_STREAM, 1)
    return lambda: states


class ConfiguredModule(nn.Module):
    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        super().__init__()
        if "get_rng_state_tracker" in arguments:
            arguments["get_rng_state_tracker"] = tracker()
            if name in ("Linear", "GroupedLinear"):
                arguments["rng_tracker_name"] = _TRACKED_STREAM
        self.kind, self.returns_bias = name, arguments.get("return_bias", False)
        self.inner = build(Layer(name, arguments))

    def forward(self, x: Tensor, raw: bool = False, **arguments: Any) -> list[Tensor]:
        """If `raw`, a quantized output stays as it is."""
        given = spelled(self.kind, arguments)
        require_arguments(f"{self.kind}.forward", type(self.inner).forward, given)
        if torch.is_tensor(given.get("m_splits")):
            declared = parameters_of(type(self.inner).forward)["m_splits"]
            if "Tensor" not in str(declared.annotation):
                raise Missing("GroupedLinear.forward(m_splits as a tensor)")
        outputs = self.inner(x, **given)
        y, *rest = outputs if isinstance(outputs, tuple) else [outputs]
        y = y.dequantize().to(x.dtype) if arguments.get("fp8_output") and not raw else y
        bias = rest.pop(0) if self.returns_bias else None
        if isinstance(bias, list):  # One for each group.
            rows = zip(bias, arguments["m_splits"], strict=True)
            bias = torch.cat([b.expand(count, -1) for b, count in rows])
            bias = bias.view(*y.shape[:-1], bias.shape[-1])
        return [y + bias if bias is not None and bias.shape[-1] else y, *rest]

    def slots(self) -> Slots:
        slots: Slots = {}
        for name, parameter in self.inner.named_parameters():
            path, _, attribute = name.rpartition(".")
            if parameter.numel():
                whole = re.sub(r"(query|key|value)_(?=weight|bias)", "", name)
                slots.setdefault(whole, []).append((self.inner.get_submodule(path), attribute))
        return slots

    def backward_dw(self) -> None:
        self.inner.backward_dw()

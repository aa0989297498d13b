"""Runs one layer in a chosen precision, on the layer's own parameters."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from te_conformance import spec
from te_conformance.audit import libraries
from te_conformance.audit.layers import MULTIPLE, Layer, main_output, split_input
from te_conformance.store.plans import PrecisionName
from te_conformance.targets.base import ScalingState, Target
from te_conformance.targets.scaled_mm.linear import unquantized

PRECISIONS: dict[PrecisionName, spec.Precision] = {
    "fp8_current": spec.CURRENT,
    "fp8_delayed": spec.DELAYED,
    "bf16": spec.BF16,
    "fp16": spec.FP16,
    "fp32": spec.FP32,
}


class Switch:
    """Takes the place of a layer's `forward`. What comes out has the dtype that it always had."""

    def __init__(self, layer: Layer, target: Target, precision: PrecisionName) -> None:
        self.layer, self.target, self.precision = layer, target, precision
        self._twins: dict[PrecisionName, nn.Module] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.precision, *args, **kwargs)

    def run(self, precision: PrecisionName, /, *args: Any, **kwargs: Any) -> Any:
        x, other_args, other_kwargs = split_input(args, kwargs)
        device, rows = x.device.type, x.shape[:-1].numel()
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        precision = precision if rows else "fp32"  # An empty tensor has no amax.
        padding = -rows % MULTIPLE if PRECISIONS[precision].recipe else 0
        given = F.pad(x.reshape(rows, -1), (0, 0, 0, padding)) if padding else x

        def restored(y: Tensor) -> Tensor:
            if padding and y.dim() == 2:
                return y[:rows].view(*x.shape[:-1], -1).to(dtype, copy=True)
            return y.to(dtype)

        output = self._forward(precision, self._parameters(), given, *other_args, **other_kwargs)
        return restored(output) if isinstance(output, Tensor) else tuple(map(restored, output))

    def engine(self, precision: PrecisionName) -> nn.Module:
        """The module that runs the GEMMs. A plain layer gets a weightless twin for each recipe."""
        if self.layer.library or not PRECISIONS[precision].recipe:
            return self.layer.module
        if precision not in self._twins:
            self._twins[precision] = self._twin()
        return self._twins[precision]

    def existing_scales(self) -> dict[str, ScalingState]:
        return self.target.scaling_state(self.engine("fp8_delayed"))

    def delayed_scales(self) -> dict[str, ScalingState]:
        """The live state. Targets create it on first use, so an unused layer runs on zeros."""
        if len(self.existing_scales()) < len(spec.OPERANDS) * len(self.layer.weights()):
            width = next(iter(self.layer.weights().values())).shape[1]
            x = torch.zeros(MULTIPLE, width, device=self.layer.device, requires_grad=True)
            frozen = {name: p.detach() for name, p in self._parameters().items()}
            with torch.enable_grad():
                y = main_output(self._forward("fp8_delayed", frozen, x))
                y.backward(torch.zeros_like(y))
        return self.existing_scales()

    def _forward(
        self,
        name: PrecisionName,
        parameters: Mapping[str, Tensor],
        x: Tensor,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        dtype, engine = PRECISIONS[name].dtype, self.engine(name)
        x, recipe = x.to(dtype), self._recipe(name)
        cast = {key: p.to(dtype).contiguous() for key, p in parameters.items()}
        with torch.autocast(x.device.type, enabled=False):
            if recipe is None and not self.layer.library:
                return unquantized(x, cast["weight"], cast.get("bias"))
            if name == "fp8_current":
                libraries.allow_new_scales(engine)
            with _holding(engine, cast), libraries.region(self.target, recipe):
                return type(engine).forward(engine, x, *args, **kwargs)

    def _recipe(self, name: PrecisionName) -> spec.Recipe | None:
        recipe = PRECISIONS[name].recipe
        if recipe and name == "fp8_delayed" and self.layer.library:
            # A module that has a history keeps its length: TE does not survive a change.
            for state in self.existing_scales().values():
                return replace(recipe, history=len(state.history))
        return recipe

    def _parameters(self) -> dict[str, Tensor]:
        module = self.layer.module
        if self.layer.library:
            return dict(module.named_parameters(recurse=False))
        bias = {} if module.bias is None else {"bias": module.bias}
        return {"weight": self.layer.weights()[""]} | bias

    def _twin(self) -> nn.Module:
        parameters, device = self._parameters(), self.layer.device
        out, width = parameters["weight"].shape
        linear = spec.Linear(width, out, "on" if "bias" in parameters else "off")
        with torch.random.fork_rng([device] if device.type == "cuda" else []):  # TE draws weights.
            twin = self.target.build(linear, parameters)
        twin._parameters.update(dict.fromkeys(parameters))
        return twin


@contextmanager
def _holding(module: Any, parameters: Mapping[str, Tensor]) -> Iterator[None]:
    own = dict(module._parameters)
    module._parameters.update(parameters)
    try:
        yield
    finally:
        module._parameters.update(own)

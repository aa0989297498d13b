"""Runs one layer in a chosen precision, on the layer's own parameters."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from te_conformance import spec
from te_conformance.audit import libraries
from te_conformance.audit.layers import MULTIPLE, Call, Layer, main_output
from te_conformance.store.plans import PrecisionName
from te_conformance.targets.base import ScalingState, Target
from te_conformance.targets.scaled_mm.linear import unquantized
from te_conformance.targets.te import meta

PRECISIONS: dict[PrecisionName, spec.Precision] = {
    "fp8_current": spec.CURRENT,
    "fp8_delayed": spec.DELAYED,
    "bf16": spec.BF16,
    "fp16": spec.FP16,
    "fp32": spec.FP32,
}


class Switch:
    """Replaces a layer's `forward`, preserving its output dtype."""

    def __init__(self, layer: Layer, target: Target, precision: PrecisionName) -> None:
        self.layer, self.target, self.precision = layer, target, precision
        self._twins: dict[PrecisionName, nn.Module] = {}

    # It swaps parameters and global state, which cannot be traced.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.precision, *args, **kwargs)

    def run(self, precision: PrecisionName, /, *args: Any, **kwargs: Any) -> Any:
        call = self.layer.call(args, kwargs)
        x, device = call.x, call.x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        precision = precision if x.numel() else "fp32"  # An empty tensor has no amax.
        given = _padded(call) if PRECISIONS[precision].recipe else call

        def restored(y: Any) -> Any:
            if not isinstance(y, Tensor):
                return y
            if given is not call and y.dim() == 2:
                parts = zip(y.split(given.groups), call.groups, strict=True)
                y = torch.cat([part[:rows] for part, rows in parts]).view(*x.shape[:-1], -1)
            # Older TE returns a view that, unlike a plain layer's, cannot be changed in place.
            borrowed = self.target.name == "te" and not self.layer.library and y._is_view()
            return y.to(dtype, copy=borrowed)

        output = self._forward(precision, self._parameters(), given)
        return restored(output) if isinstance(output, Tensor) else tuple(map(restored, output))

    @torch.no_grad()
    def output_in(self, precision: PrecisionName, args: Any, kwargs: Any) -> Tensor:
        """Reruns a call in another precision and returns the output as FP32."""
        # Drop `is_first_microbatch`, so that TE's weight cache is left untouched.
        kwargs = {key: value for key, value in kwargs.items() if key != "is_first_microbatch"}
        if precision == "fp8_delayed":
            # A warm-up run sets the scales. Hide its saved tensors from activation checkpointing.
            with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
                self.run(precision, *args, **kwargs)
        return main_output(self.run(precision, *args, **kwargs)).float()

    def engine(self, precision: PrecisionName) -> nn.Module:
        """The module that runs the GEMMs: for a plain layer, a weightless FP8 copy per recipe."""
        if self.layer.library or not PRECISIONS[precision].recipe:
            return self.layer.module
        if precision not in self._twins:
            self._twins[precision] = self._twin()
        return self._twins[precision]

    def existing_scales(self) -> dict[str, ScalingState]:
        return self.target.scaling_state(self.engine("fp8_delayed"))

    def delayed_scales(self) -> dict[str, ScalingState]:
        """The live scaling state. It is created lazily, so an unused layer first runs on zeros."""
        if len(self.existing_scales()) < len(spec.OPERANDS) * len(self.layer.weights()):
            width = next(iter(self.layer.weights().values())).shape[1]
            groups = [MULTIPLE] * (len(self.layer.weights()) if self.layer.grouped else 1)
            x = torch.zeros(sum(groups), width, device=self.layer.device, requires_grad=True)
            frozen = {name: p.detach() for name, p in self._parameters().items()}
            with torch.enable_grad():
                y = main_output(self._forward("fp8_delayed", frozen, Call(x, groups, (), {})))
                y.backward(torch.zeros_like(y))
        return self.existing_scales()

    def _forward(self, name: PrecisionName, parameters: Mapping[str, Tensor], call: Call) -> Any:
        dtype, engine = PRECISIONS[name].dtype, self.engine(name)
        x, recipe = call.x.to(dtype), self._recipe(name)
        args = (call.groups, *call.args) if self.layer.grouped else call.args
        cast = {key: p.to(dtype).contiguous() for key, p in parameters.items()}
        with torch.autocast(x.device.type, enabled=False):
            if recipe is None and not self.layer.library:
                return unquantized(x, cast["weight"], cast.get("bias"))
            if name == "fp8_current":
                meta.allow_new_scales(engine)
            with _holding(engine, cast), libraries.region(self.target, recipe):
                return type(engine).forward(engine, x, *args, **call.kwargs)

    def _recipe(self, name: PrecisionName) -> spec.Recipe | None:
        recipe = PRECISIONS[name].recipe
        if recipe and name == "fp8_delayed" and self.layer.library:
            # Keep the existing amax history length: TE fails if it changes.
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
        with torch.random.fork_rng([device] if device.type == "cuda" else []):  # TE's init uses RNG
            twin = self.target.build(linear, parameters)
        twin._parameters.update(dict.fromkeys(parameters))
        return twin


@contextmanager
def intercepting(
    switches: Mapping[str, Switch], change: Callable[[str, Tensor, Any, Any], Tensor]
) -> Iterator[None]:
    """Each layer's output becomes `change(name, output, args, kwargs)`."""

    def hook(name: str, _: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        y = change(name, main_output(output), args, kwargs)
        return y if isinstance(output, Tensor) else (y, *output[1:])

    with ExitStack() as hooks:
        for name, switch in switches.items():
            register = switch.layer.module.register_forward_hook
            hooks.enter_context(register(partial(hook, name), with_kwargs=True))
        yield


def _padded(call: Call) -> Call:
    """Pads each group's rows to a multiple of 16 for FP8 GEMMs. Zeros do not change the amax."""
    if not any(rows % MULTIPLE for rows in call.groups):
        return call
    parts = call.x.reshape(sum(call.groups), -1).split(call.groups)
    padded = [F.pad(part, (0, 0, 0, -len(part) % MULTIPLE)) for part in parts]
    return call._replace(x=torch.cat(padded), groups=[len(part) for part in padded])


@contextmanager
def _holding(module: Any, parameters: Mapping[str, Tensor]) -> Iterator[None]:
    own = dict(module._parameters)
    module._parameters.update(parameters)
    try:
        yield
    finally:
        module._parameters.update(own)

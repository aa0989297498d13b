"""Runs one layer in a chosen precision, on the layer's own parameters."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from te_conformance import spec
from te_conformance.audit import libraries
from te_conformance.audit.layers import main_output
from te_conformance.audit.layers.base import Call, Layer, multiple, multiply_unquantized
from te_conformance.audit.layers.modules import LibraryModule
from te_conformance.spec import PRECISIONS, PrecisionName, is_fp8
from te_conformance.targets.base import ScalingState, Target
from te_conformance.targets.te import meta


class Switch:
    """Replaces a layer's `forward`, preserving its output dtype."""

    def __init__(self, layer: Layer, target: Target, precision: PrecisionName) -> None:
        self.layer, self.target = layer, target
        self.planned = self.precision = precision
        self._is_engine = isinstance(layer, LibraryModule)
        self._twins: dict[tuple[PrecisionName, str], nn.Module] = {}

    # It swaps parameters and global state, which cannot be traced.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.precision, self.layer.call(args, kwargs))

    def run(self, precision: PrecisionName, call: Call) -> Any:
        x, device = call.x, call.x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        return self.layer.forward(call, partial(self._multiply, precision, dtype))

    def rerun(self, precision: PrecisionName, call: Call) -> Tensor:
        """Repeats a call in another precision and returns the output as FP32."""
        # Drop `is_first_microbatch`, so that TE's weight cache is left untouched.
        kwargs = {key: value for key, value in call.kwargs.items() if key != "is_first_microbatch"}
        call = call._replace(kwargs=kwargs)
        if precision == "fp8_delayed":
            # A warm-up run sets the scales. Hide its saved tensors from activation checkpointing.
            with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
                self.run(precision, call)
        return main_output(self.run(precision, call)).float()

    def engine(self, precision: PrecisionName, gemm: str | None = None) -> nn.Module | None:
        """The target's module that runs a GEMM: the layer itself, or a weightless FP8 copy."""
        if self._is_engine:
            return self.layer.module
        if not is_fp8(precision):
            return None
        if (key := (precision, gemm or self.layer.gemms[0])) not in self._twins:
            self._twins[key] = self._twin(self.layer.parameters(key[1]))
        return self._twins[key]

    def existing_scales(self) -> dict[str, ScalingState]:
        engine = self.engine("fp8_delayed")
        assert engine is not None
        return self.target.scaling_state(engine)

    def delayed_scales(self) -> dict[str, ScalingState]:
        """The live scaling state. It is created lazily, so an unused layer first runs on zeros."""
        weights = self.layer.weights()
        if len(self.existing_scales()) < len(spec.OPERANDS) * len(weights):
            width = next(iter(weights.values())).shape[1]
            groups = [multiple("fp8_delayed")] * (len(weights) if self.layer.grouped else 1)
            x = torch.zeros(sum(groups), width, device=self.layer.device, requires_grad=True)
            frozen = {name: p.detach() for name, p in self.layer.parameters("").items()}
            with torch.enable_grad():
                y = main_output(self._forward("fp8_delayed", "", frozen, Call(x, groups)))
                y.backward(torch.zeros_like(y))
        return self.existing_scales()

    def _multiply(self, precision: PrecisionName, dtype: torch.dtype, gemm: str, call: Call) -> Any:
        precision = precision if call.x.numel() else "fp32"  # An empty tensor has no amax.
        given = _padded(call, multiple(precision))

        def restored(y: Any) -> Any:
            if not isinstance(y, Tensor):
                return y
            if given is not call and y.dim() == 2:
                parts = zip(y.split(given.groups), call.groups, strict=True)
                y = torch.cat([part[:rows] for part, rows in parts]).view(*call.x.shape[:-1], -1)
            # Older TE returns a view that, unlike a plain layer's, cannot be changed in place.
            borrowed = self.target.name == "te" and not self._is_engine and y._is_view()
            return y.to(dtype, copy=borrowed)

        output = self._forward(precision, gemm, self.layer.parameters(gemm), given)
        return restored(output) if isinstance(output, Tensor) else tuple(map(restored, output))

    def _forward(
        self, name: PrecisionName, gemm: str, parameters: Mapping[str, Tensor], call: Call
    ) -> Any:
        dtype, engine = PRECISIONS[name].dtype, self.engine(name, gemm)
        x, cast = call.x.to(dtype), {key: p.to(dtype) for key, p in parameters.items()}
        with torch.autocast(x.device.type, enabled=False):
            if engine is None:
                return multiply_unquantized(cast, call._replace(x=x))
            if is_fp8(name) and name != "fp8_delayed":
                meta.allow_new_scales(engine)
            args = (call.groups, *call.args) if self.layer.grouped else call.args
            with _holding(engine, cast), libraries.region(self.target, self._recipe(name)):
                return type(engine).forward(engine, x, *args, **call.kwargs)

    def _recipe(self, name: PrecisionName) -> spec.Recipe | None:
        recipe = PRECISIONS[name].recipe
        if recipe and name == "fp8_delayed" and self._is_engine:
            # Keep the existing amax history length: TE fails if it changes.
            for state in self.existing_scales().values():
                return replace(recipe, history=len(state.history))
        return recipe

    def _twin(self, parameters: Mapping[str, Tensor]) -> nn.Module:
        matrices, device = [p for p in parameters.values() if p.dim() == 2], self.layer.device
        out, width = matrices[0].shape
        bias: Literal["on", "off"] = "on" if len(parameters) > len(matrices) else "off"
        grouped = spec.GroupedLinear(width, out, (0,) * len(matrices), bias)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):  # TE's init uses RNG
            twin = self.target.build(
                grouped if self.layer.grouped else spec.Linear(width, out, bias), parameters
            )
        twin._parameters.update(dict.fromkeys(parameters))
        return twin


@contextmanager
def intercepting(
    switches: Mapping[str, Switch], change: Callable[[str, Tensor, Call], Tensor]
) -> Iterator[None]:
    """Each layer's output becomes `change(name, output, call)`."""

    def hook(name: str, _: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        y = change(name, main_output(output), switches[name].layer.call(args, kwargs))
        return y if isinstance(output, Tensor) else (y, *output[1:])

    with ExitStack() as hooks:
        for name, switch in switches.items():
            register = switch.layer.module.register_forward_hook
            hooks.enter_context(register(partial(hook, name), with_kwargs=True))
        yield


def _padded(call: Call, side: int) -> Call:
    """Pads each group's rows to a multiple of `side`. Zeros do not change the amax."""
    if not any(rows % side for rows in call.groups):
        return call
    parts = call.x.reshape(sum(call.groups), -1).split(call.groups)
    padded = [F.pad(part, (0, 0, 0, -len(part) % side)) for part in parts]
    return call._replace(x=torch.cat(padded), groups=[len(part) for part in padded])


@contextmanager
def _holding(module: Any, parameters: Mapping[str, Tensor]) -> Iterator[None]:
    own = dict(module._parameters)
    module._parameters.update({key: p.contiguous() for key, p in parameters.items()})
    try:
        yield
    finally:
        module._parameters.update(own)

"""Chains of `te.ops` from the arguments of a row of the grid, for TE's fuser to combine."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from te_conformance.targets.base import Slots, Unavailable
from te_conformance.targets.te.configured import parameters_of, require_arguments, tracker

_ACTIVATIONS = {
    name.lower(): name
    for name in [
        "GELU",
        "GEGLU",
        "GLU",
        "QGELU",
        "QGEGLU",
        "ReLU",
        "ReGLU",
        "SReLU",
        "SReGLU",
        "SiLU",
        "SwiGLU",
    ]
} | {"clamped_swiglu": "ClampedSwiGLU"}
# For each kind of operation, the row's arguments that it takes, and its own names for them.
_OF_A_NORM = {name: name for name in ("eps", "zero_centered_gamma", "sm_margin")}
_OF_AN_ACTIVATION = {name: name for name in ("cache_quantized_input", "glu_interleave_size")}
_OF_A_BIAS = {"tp_group": "tensor_parallel_group"}
_OF_A_GEMM = _OF_A_BIAS | {
    "parallel_mode": "tensor_parallel_mode",
    "sequence_parallel": "sequence_parallel",
    "fuse_wgrad_accumulation": "accumulate_into_main_grad",
    "delay_wgrad_compute": "delay_wgrad_compute",
    "get_rng_state_tracker": "rng_state_tracker_function",
}


class Operations(nn.Module):
    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        super().__init__()
        if "get_rng_state_tracker" in arguments:
            arguments["get_rng_state_tracker"] = tracker()
        self.arguments, self.named = arguments, Slots()
        given, width, out = arguments.get, arguments["in_features"], arguments["out_features"]
        self.widening = 1 if name == "ops.Sequential" else out // width
        steps = [_make("MakeExtraOutput", in_place=True)] if given("MakeExtraOutput") else []
        if name == "ops.Sequential":
            steps += self.mlp(width, out)
        elif name == "ops.Linear":
            steps += self.linear("", width, out)
        else:
            sizes, options = (given("num_gemms"), width, out), self.taken(_OF_A_GEMM)
            steps += [
                self.weighted("GroupedLinear", "", *sizes, bias=given("bias", True), **options)
            ]
        if given("ConstantScale"):
            steps.append(_make("ConstantScale", given("ConstantScale")))
        if given("AddExtraInput"):
            steps.append(_make("AddExtraInput", in_place=True))
        self.inner = _make("Sequential", *steps)

    def taken(self, names: dict[str, str]) -> dict[str, Any]:
        return {own: self.arguments[name] for name, own in names.items() if name in self.arguments}

    def mlp(self, width: int, ffn: int) -> list[Any]:
        given = self.arguments.get
        activation, norm = given("activation", "gelu"), given("normalization", "LayerNorm")
        options = given("activation_params", {}) | self.taken(_OF_AN_ACTIVATION)
        return [
            self.weighted(norm, "layer_norm_", width, **self.taken(_OF_A_NORM)),
            *self.linear("fc1_", width, ffn * (1 + activation.endswith("glu"))),
            _make(_ACTIVATIONS[activation], **options),
            *self.linear("fc2_", ffn, width),
        ]

    def linear(self, prefix: str, width: int, out: int) -> list[Any]:
        given, options = self.arguments.get, self.taken(_OF_A_GEMM)
        steps, bias = [_make("Quantize")] if given("Quantize") else [], given("bias", True)
        if not given("BasicLinear"):
            return [*steps, self.weighted("Linear", prefix, width, out, bias=bias, **options)]
        steps.append(self.weighted("BasicLinear", prefix, width, out, **options))
        options = self.taken(_OF_A_BIAS) | {"tensor_parallel": "parallel_mode" in self.arguments}
        return [*steps, self.weighted("Bias", prefix, out, **options)] if bias else steps

    def weighted(self, name: str, prefix: str, *args: object, **options: object) -> Any:
        place = {"device": self.arguments["device"], "dtype": self.arguments["params_dtype"]}
        operation = _make(name, *args, **place, **options)
        groups = ["", *map(str, range(self.arguments.get("num_gemms", 0)))]
        for attribute in (kind + group for kind in ("weight", "bias") for group in groups):
            if getattr(operation, attribute, None) is not None:
                self.named[prefix + attribute] = [(operation, attribute)]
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
        raise Unavailable(f"te.ops.{name}")
    if "in_place" not in parameters_of(kind.__init__):  # At first it was the only way.
        options.pop("in_place", None)
    require_arguments(kind.__init__, options)
    return kind(*args, **options)

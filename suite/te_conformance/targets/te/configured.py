"""TE's modules from the arguments of a row of the grid."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from te_conformance.spec.options import NORMS, OPS
from te_conformance.targets.base import Slots, Unavailable

_ATTENTION_SPELLING = {"eps": "layernorm_epsilon"}
_SPELLINGS = {
    "MultiheadAttention": _ATTENTION_SPELLING,
    "TransformerLayer": _ATTENTION_SPELLING
    | {"attn_mask_type": "self_attn_mask_type", "qkv_format": "attn_input_format"},
}
_ACTIVATIONS = {"gelu": "GELU", "geglu": "GEGLU", "swiglu": "SwiGLU"}
_TRACKED_STREAM = "model-parallel-rng"


def configure(module: str, arguments: Mapping[str, Any]) -> nn.Module:
    return (_Operations if module in OPS else _Module)(module, dict(arguments))


def _te() -> Any:
    return import_module("transformer_engine.pytorch")


@cache
def _parameters(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def require_arguments(function: Callable[..., object], names: Mapping[str, object]) -> None:
    for name in names.keys() - _parameters(function).keys():
        raise Unavailable(f"`{name}` of {function.__qualname__.removesuffix('.__init__')}")


def _tracker() -> Callable[[], object]:
    tracker = _te().CudaRNGStatesTracker()
    tracker.add(_TRACKED_STREAM, 1)
    return lambda: tracker


class _Module(nn.Module):
    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        super().__init__()
        kind, self.spelling = getattr(_te(), name), _SPELLINGS.get(name, {})
        if "get_rng_state_tracker" in arguments:
            arguments["get_rng_state_tracker"] = _tracker()
            if "rng_tracker_name" in _parameters(kind.__init__):
                arguments["rng_tracker_name"] = _TRACKED_STREAM
        activation = arguments.get("activation", "")
        if activation not in _te().LayerNormMLP.__doc__:
            raise Unavailable(f"the activation {activation}")
        if name in NORMS:
            del arguments["normalization"]
        else:
            require_arguments(kind.__init__, self.spelled(arguments))
        self.returns_bias = arguments.get("return_bias", False)
        self.inner = kind(**self.spelled(arguments))

    def spelled(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {self.spelling.get(name, name): value for name, value in arguments.items()}

    def forward(self, x: Tensor, **arguments: Any) -> list[Tensor]:
        require_arguments(type(self.inner).forward, self.spelled(arguments))
        outputs = self.inner(x, **self.spelled(arguments))
        y, *rest = outputs if isinstance(outputs, tuple) else [outputs]
        y = y.dequantize() if arguments.get("fp8_output") else y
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


class _Operations(nn.Module):
    """A Linear, or the operations of a LayerNormMLP, for TE's fuser to combine."""

    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        super().__init__()
        self.arguments, self.named = arguments, Slots()
        given, width = arguments.get, arguments["in_features"]
        steps = [self.make("MakeExtraOutput", in_place=True)] if given("MakeExtraOutput") else []
        if name == "ops.Linear":
            steps += self.linear("", width, arguments["out_features"])
        else:
            activation, ffn = given("activation", "gelu"), arguments["out_features"]
            options = {key: arguments[key] for key in ("eps", "zero_centered_gamma") if given(key)}
            norm = self.weighted(
                given("normalization", "LayerNorm"), "layer_norm_", width, **options
            )
            steps += [norm, *self.linear("fc1_", width, ffn * (1 + activation.endswith("glu")))]
            steps += [self.make(_ACTIVATIONS[activation]), *self.linear("fc2_", ffn, width)]
        if given("ConstantScale"):
            steps.append(self.make("ConstantScale", arguments["ConstantScale"]))
        if given("AddExtraInput"):
            steps.append(self.make("AddExtraInput", in_place=True))
        self.out = arguments["out_features"] if name == "ops.Linear" else width
        self.inner = _te().ops.Sequential(*steps)

    def make(self, name: str, *args: object, **options: object) -> Any:
        kind = getattr(_te().ops, name, None)
        if kind is None:
            raise Unavailable(f"te.ops.{name}")
        if "in_place" not in _parameters(kind.__init__):  # Before 2.7 it was the only way.
            options.pop("in_place", None)
        return kind(*args, **options)

    def weighted(self, name: str, prefix: str, *args: object, **options: object) -> Any:
        place = {"device": self.arguments["device"], "dtype": self.arguments["params_dtype"]}
        operation = self.make(name, *args, **place, **options)
        for attribute in ("weight", "bias"):
            if getattr(operation, attribute, None) is not None:
                self.named[prefix + attribute] = [(operation, attribute)]
        return operation

    def linear(self, prefix: str, width: int, out: int) -> list[Any]:
        given = self.arguments.get
        options = {
            "accumulate_into_main_grad": given("fuse_wgrad_accumulation", False),
            "sequence_parallel": given("sequence_parallel", False),
            "rng_state_tracker_function": _tracker() if given("get_rng_state_tracker") else None,
        }
        cast = [self.make("Quantize")] if given("Quantize") else []
        bias = given("bias", True)
        if not given("BasicLinear"):
            return [*cast, self.weighted("Linear", prefix, width, out, bias=bias, **options)]
        product = self.weighted("BasicLinear", prefix, width, out, **options)
        return [*cast, product, *([self.weighted("Bias", prefix, out)] if bias else [])]

    def forward(self, x: Tensor) -> list[Tensor]:
        added = [x.tile(self.out // x.shape[-1])] if self.arguments.get("AddExtraInput") else []
        outputs = self.inner(x, *added)
        y, *rest = outputs if isinstance(outputs, tuple) else [outputs]
        # In place, TE adds to the extra output's gradient, so that gets a buffer of its own.
        return [y, *(extra * 1 for extra in rest)]

    def slots(self) -> Slots:
        return self.named

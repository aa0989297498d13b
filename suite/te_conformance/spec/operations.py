"""The chain of `te.ops` that the arguments of a row of the grid stand for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

_ACTIVATIONS = {
    name.lower(): name
    for name in "GELU GEGLU GLU QGELU QGEGLU ReLU ReGLU SReLU SReGLU SiLU SwiGLU".split()  # noqa: SIM905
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


class Operation(NamedTuple):
    kind: str
    args: tuple[object, ...] = ()
    options: Mapping[str, object] = {}
    prefix: str | None = None
    """Of our names for its parameters, if it has any."""


@dataclass(frozen=True)
class Chain:
    module: str
    arguments: Mapping[str, Any]

    @property
    def widening(self) -> int:
        out, width = self.arguments["out_features"], self.arguments["in_features"]
        return 1 if self.module == "ops.Sequential" else out // width

    def steps(self) -> list[Operation]:
        given, in_place = self.arguments.get, {"in_place": True}
        width, out = self.arguments["in_features"], self.arguments["out_features"]
        steps = [Operation("MakeExtraOutput", (), in_place)] if given("MakeExtraOutput") else []
        if self.module == "ops.Sequential":
            steps += self._mlp(width, out)
        elif self.module == "ops.Linear":
            steps += self._linear("", width, out)
        else:
            options = {"bias": given("bias", True)} | self._taken(_OF_A_GEMM)
            steps += [self._weighted("GroupedLinear", "", options, given("num_gemms"), width, out)]
        if given("Quantize:backward"):
            steps.append(Operation("Quantize", (), {"forward": False, "backward": True}))
        if given("ConstantScale"):
            steps.append(Operation("ConstantScale", (given("ConstantScale"),)))
        if given("AddExtraInput"):
            steps.append(Operation("AddExtraInput", (), in_place))
        return steps

    def _mlp(self, width: int, ffn: int) -> list[Operation]:
        given = self.arguments.get
        activation, norm = given("activation", "gelu"), given("normalization", "LayerNorm")
        options = given("activation_params", {}) | self._taken(_OF_AN_ACTIVATION)
        return [
            self._weighted(norm, "layer_norm_", self._taken(_OF_A_NORM), width),
            *self._linear("fc1_", width, ffn * (1 + activation.endswith("glu"))),
            Operation(_ACTIVATIONS[activation], (), options),
            *self._linear("fc2_", ffn, width),
        ]

    def _linear(self, prefix: str, width: int, out: int) -> list[Operation]:
        given, options = self.arguments.get, self._taken(_OF_A_GEMM)
        steps, bias = [Operation("Quantize")] if given("Quantize") else [], given("bias", True)
        if not given("BasicLinear"):
            return [*steps, self._weighted("Linear", prefix, {"bias": bias} | options, width, out)]
        steps.append(self._weighted("BasicLinear", prefix, options, width, out))
        options = self._taken(_OF_A_BIAS) | {"tensor_parallel": "parallel_mode" in self.arguments}
        return [*steps, self._weighted("Bias", prefix, options, out)] if bias else steps

    def _weighted(
        self, kind: str, prefix: str, options: dict[str, Any], *args: object
    ) -> Operation:
        place = {"device": self.arguments["device"], "dtype": self.arguments["params_dtype"]}
        return Operation(kind, args, place | options, prefix)

    def _taken(self, names: dict[str, str]) -> dict[str, Any]:
        return {own: self.arguments[name] for name, own in names.items() if name in self.arguments}

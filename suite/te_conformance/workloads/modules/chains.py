"""One module's output as another's input, also where it or its gradient is quantized."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_conformance.judge.measure import Measure
from te_conformance.judge.modules import judge_module
from te_conformance.reference.arithmetic import Exact, Ideal
from te_conformance.reference.layers import LayerFormula
from te_conformance.reference.modules import Formulas
from te_conformance.spec import LayerNormMLP, Precision
from te_conformance.spec.layers import Layer
from te_conformance.targets.base import Parts
from te_conformance.workloads.grid.blocks import WIDTH, drawn_weight, gaussian
from te_conformance.workloads.grid.model import fill, gradient_of
from te_conformance.workloads.modules.problems import WARMUP_STEPS

TOKENS = 256
_SQUARE = {"in_features": WIDTH, "out_features": WIDTH}
_INIT: dict[str, dict[str, Any]] = {
    "LayerNorm": {"normalized_shape": WIDTH},
    "LayerNormMLP": {"hidden_size": WIDTH, "ffn_hidden_size": WIDTH},
    "GroupedLinear": _SQUARE | {"num_gemms": 2},
}


class Link(NamedTuple):
    module: str
    argument: str = ""
    """`fp8_output` or `fp8_grad`."""

    def __str__(self) -> str:
        return ":".join(filter(None, self))

    @property
    def layer(self) -> Layer:
        call: dict[str, Any] = {self.argument: True} if self.argument else {}
        call |= {"m_splits": [TOKENS // 2] * 2} if self.module == "GroupedLinear" else {}
        return Layer(self.module, _INIT.get(self.module, _SQUARE), call)


def compare(
    target: Parts, links: tuple[Link, Link], precision: Precision, seed: int
) -> list[Measure]:
    place = {"device": target.device, "params_dtype": precision.dtype}
    layers = [link.layer for link in links]
    modules: list[Any] = [target.configure(la.kind, {**la.init, **place}) for la in layers]
    parameters, weights = {}, {}
    for index, module in enumerate(modules):
        for name, (slot,) in module.slots().items():
            key = f"{index}.{name}"
            parameters[key] = getattr(*slot)
            weights[key] = drawn_weight(name, tuple(parameters[key].shape), False, seed + index)
            fill([parameters[key]], weights[key])
    x, dy = (gaussian((TOKENS, WIDTH), seed + i).to(precision.dtype) for i in range(2))

    for _ in range(WARMUP_STEPS + 1):
        y = leaf = x.to(target.device, copy=True).requires_grad_()
        with target.autocast(precision.recipe):
            for module, layer in zip(modules, layers, strict=True):
                module.zero_grad()
                (y,) = module(
                    y, **layer.call, **{"raw": True} if "fp8_output" in layer.call else {}
                )
        y.backward(dy.to(target.device))
    got = {"output": y.detach(), "grad(input)": gradient_of(leaf, "the input")}
    got |= {f"grad({key})": gradient_of(parameter, key) for key, parameter in parameters.items()}

    def solve(arithmetic: Exact) -> dict[str, Tensor]:
        leaves = {key: t.double().requires_grad_() for key, t in ({"input": x} | weights).items()}
        y = leaves["input"]
        for index, layer in enumerate(layers):
            own = {key[2:]: t for key, t in leaves.items() if key.startswith(f"{index}.")}
            (y,) = LayerFormula(Formulas(own, arithmetic), layer).outputs(y)
        gradients = torch.autograd.grad(y, list(leaves.values()), dy.double())
        named = zip(leaves, gradients, strict=True)
        return {"output": y.detach()} | {f"grad({key})": arithmetic.store(t) for key, t in named}

    got = {name: t.to("cpu", precision.dtype) for name, t in got.items()}
    two_gemms = LayerNormMLP(WIDTH, WIDTH)
    return judge_module(two_gemms, precision, got, solve(Exact()), solve(Ideal(precision)))

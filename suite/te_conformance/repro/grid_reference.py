"""The float64 reference of one row of the grid as plain torch calls, and the check's limits."""

import re
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from te_conformance.judge.modules import judge_module
from te_conformance.reference.arithmetic import Exact, Ideal
from te_conformance.reference.configured import Configured
from te_conformance.reference.modules import Formulas
from te_conformance.repro.grid import Code
from te_conformance.repro.scripts import NoScript, literal
from te_conformance.spec.grid import Row
from te_conformance.spec.models import SizedRow
from te_conformance.spec.options import ATTENDING, GROUPED, NORMS
from te_conformance.workloads.grid.blocks import (
    OUT,
    WIDTH,
    arguments_of,
    drawn_weight,
    gaussian,
    tokens_of,
)
from te_conformance.workloads.grid.pairs import nearest_spec


class Reference(NamedTuple):
    exact: str
    """The body of a function of `x` and the weights."""
    weights: list[str]
    errors: dict[str, tuple[float, float]]
    """The range of each result's relative error."""
    gains: dict[str, tuple[float, float]]


def reference_of(row: Row, seed: int) -> Reference:
    if row.module in ATTENDING or isinstance(row, SizedRow):
        raise NoScript("the float64 reference of this row is too long for a script")
    init, call = arguments_of(row)
    centered, shapes = init.get("zero_centered_gamma", False), _shapes(row)
    x = gaussian((*tokens_of(row, 2), WIDTH), seed).to(row.precision.dtype)
    tokens = x.shape[:-1].numel()
    call["m_splits"] = [0, tokens] if row.has("idle_expert") else [tokens // 2] * 2
    inputs = [x, *(drawn_weight(name, shape, centered, seed) for name, shape in shapes.items())]

    def forward(arithmetic: Exact, x: Tensor, *weights: Tensor) -> Tensor:
        formulas = Formulas(dict(zip(shapes, weights, strict=True)), arithmetic)
        return torch.cat(Configured(formulas, init | call).outputs(row.module, x), -1)

    def solve(arithmetic: Exact) -> dict[str, Tensor]:
        leaves = [tensor.double().requires_grad_() for tensor in inputs]
        y = forward(arithmetic, *leaves)
        dy = gaussian(y.shape, seed + 1).to(row.precision.dtype).double()
        gradients = map(arithmetic.store, torch.autograd.grad(y, leaves, dy))
        names = (f"grad({name})" for name in ["input", *shapes])
        return {"output": y.detach()} | dict(zip(names, gradients, strict=True))

    exact, ideal = solve(Exact()), solve(Ideal(row.precision))
    precision = row.precision.unquantized if row.module in NORMS else row.precision
    stored = {name: tensor.to(precision.dtype) for name, tensor in ideal.items()}
    errors, gains = {}, {}
    for measure in judge_module(nearest_spec(row), precision, stored, exact, ideal):
        name, _, kind = measure.subject.partition(", ")
        norm = exact[name].norm()
        if kind == "error ratio" and measure.got:
            unit = ((stored[name] - exact[name]).norm() / norm).item() / measure.got
            errors[name] = (max(0, measure.low) * unit, measure.high * unit)
        elif kind == "gain":
            unit = ((ideal[name] * exact[name]).sum() / norm**2).item()
            gains[name] = (measure.low * unit, measure.high * unit)
    traced = make_fx(lambda given: forward(Exact(), *given))([t.double() for t in inputs])
    return Reference(_body(traced, ["x", *shapes]), list(shapes), errors, gains)


def _body(module: torch.fx.GraphModule, names: list[str]) -> str:
    graph = module.graph
    graph.eliminate_dead_code()
    own = dict(zip(graph.find_nodes(op="placeholder"), names, strict=True))
    lines = []
    for node in graph.nodes:
        args = [torch.fx.map_arg(a, lambda n: Code(own.get(n, n.name))) for a in node.args]
        keywords = (f"{name}={value}" for name, value in node.kwargs.items() if name != "device")
        listed = ", ".join([*map(literal, args), *keywords])
        if node.op == "output":
            lines.append(f"return {listed.strip('[]')}")
        elif node.op == "get_attr":
            constant = getattr(module, str(node.target))
            lines.append(f"{node.name} = torch.tensor({constant.tolist()}, dtype={constant.dtype})")
        elif node.op == "call_function" and node.name.startswith("getitem"):
            lines.append(f"{node.name} = {args[0]}[{args[1]}]")
        elif node.op == "call_function":
            lines.append(f"{node.name} = {re.sub(r'[.]default$', '', str(node.target))}({listed})")
    return "\n".join(lines)


def _shapes(row: Row) -> dict[str, tuple[int, ...]]:
    init = arguments_of(row)[0]
    fan = OUT * (1 + init.get("activation", "").endswith("glu"))
    norm, gemms = None, {"{}": (OUT, WIDTH)}
    if row.module in NORMS:
        norm, gemms = "", {}
    elif row.module in GROUPED:
        gemms = {"{}0": (OUT, WIDTH), "{}1": (OUT, WIDTH)}
    elif row.module == "LayerNormLinear":
        norm = "layer_norm_"
    elif row.module in ("LayerNormMLP", "ops.Sequential"):
        norm, gemms = "layer_norm_", {"fc1_{}": (fan, WIDTH), "fc2_{}": (WIDTH, OUT)}
    shapes: dict[str, tuple[int, ...]] = {}
    if norm is not None:
        kinds = ["weight"] + ["bias"] * (init.get("normalization") != "RMSNorm")
        shapes |= {norm + kind: (WIDTH,) for kind in kinds}
    for name, shape in gemms.items():
        shapes[name.format("weight")] = shape
        if init.get("bias", True):
            shapes[name.format("bias")] = shape[:1]
    return shapes

"""Layers of a model's size against float64, in a small share of a whole reference's time."""

import math
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from te_conformance.judge.gemm import SPLIT_FROM_K
from te_conformance.judge.measure import Measure
from te_conformance.judge.modules import judge_module
from te_conformance.spec import (
    FP32,
    GroupedLinear,
    LayerNormMLP,
    Linear,
    Norm,
    Precision,
    TransformerLayer,
)
from te_conformance.spec.models import LayerSpec, Sized
from te_conformance.targets.base import Target
from te_conformance.workloads.modules import comparing, linear_gemms, problems
from te_conformance.workloads.modules.comparing import ELEMENT_STRIDE, STATISTICAL_STRIDE
from te_conformance.workloads.modules.problems import Data, Problem, Results

DISTINCT_EXPERTS = 3
# The tokens, and the channels, of the problem that a fused module repeats.
CORE = 512
# The least that NVFP4 scales and transforms together.
RUN = 16


def judge_gemms(target: Target, layer: Sized, seed: int) -> list[Measure]:
    """A Linear's three GEMMs, on one element of every tile."""
    problem = _linear_problem(layer, seed)
    got = _run(problem, target, layer.precision)
    return _judge_linear(problem, got, layer.precision)


def judge_layer(target: Target, layer: Sized, seed: int) -> list[Measure]:
    if isinstance(layer.spec, GroupedLinear):
        return _judge_experts(target, layer, layer.spec, seed)
    return _judge_by_its_core(target, layer, seed)


def _judge_experts(target: Target, layer: Sized, spec: GroupedLinear, seed: int) -> list[Measure]:
    """Each expert as a Linear. A few problems take turns, so the host holds only those."""
    few = [_linear_problem(layer.gemms[0], seed + i) for i in range(DISTINCT_EXPERTS)]
    experts = [few[i % len(few)] for i in range(layer.groups)]
    weights = {f"{n}{i}": w for i, p in enumerate(experts) for n, w in p.weights.items()}
    x, dy = (
        torch.cat([getattr(p, name).to(target.device) for p in experts]) for name in ("x", "dy")
    )
    got = _run(Problem(spec, weights, x, dy), target, layer.precision)

    measures = []
    for i, problem in enumerate(experts):
        own = {name: got[name].split(spec.rows)[i] for name in ("output", "grad(input)")}
        own |= {f"grad({name})": got[f"grad({name}{i})"] for name in problem.weights}
        found = _judge_linear(problem, own, layer.precision)
        measures += [replace(m, subject=f"expert {i}, {m.subject}") for m in found]
    return measures


def _judge_by_its_core(target: Target, layer: Sized, seed: int) -> list[Measure]:
    """Builds the layer from copies of the tokens and channels of a small problem, its core.

    Only the originals get a gradient, and only they feed an MLP's second GEMM. So the layer's
    results there are the core's, and every operand has the core's amax.
    """
    spec, precision = layer.spec, layer.precision
    assert not isinstance(spec, TransformerLayer), "no model has one"
    # Without FP8 the judge must allow for split-K, which it does only from that many tokens on.
    rows = _Copies(layer.tokens, CORE if precision.recipe or not layer.weights else SPLIT_FROM_K)
    axis = "ffn" if isinstance(spec, LayerNormMLP) else "out"
    channels = _Copies(getattr(spec, axis, 1), CORE)
    small: LayerSpec = spec
    if not isinstance(spec, Norm):
        small = replace(spec, **{axis: len(channels.originals)})  # type: ignore[arg-type]
    core = comparing.draw(small, precision.dtype, (len(rows.originals),), Data(), seed)

    weights = {name: channels.enlarged(name, w, spec) for name, w in core.weights.items()}
    wide = hasattr(spec, "out")
    dy = rows.padded(channels.padded(core.dy, 1) if wide else core.dy, 0)
    got = _run(Problem(spec, weights, core.x[rows.sources], dy), target, precision)

    output, dx = got["output"], got["grad(input)"]
    own = {f"grad({n})": channels.reduced(n, got[f"grad({n})"], spec) for n in weights}
    own["grad(input)"] = rows.pick(dx, 0)
    own["output"] = rows.pick(channels.pick(output, 1) if wide else output, 0)
    repeated = own["output"][rows.sources.to(output.device)]
    repeated = repeated[:, channels.sources.to(output.device)] if wide else repeated
    distance = (output - repeated).norm(dim=1).float() / repeated.norm(dim=1).float()
    farthest, row = distance.nan_to_num(math.inf).max(0)
    stray = int(dx.count_nonzero() - own["grad(input)"].count_nonzero())
    return [
        *judge_module(spec, precision, own, core.exact, core.ideal(precision)),
        Measure(
            "output, largest distance of a token from an equal one",
            float(farthest),
            why="roundings move a row by under 0.3, also in NVFP4; a wrong row is 1 or more away",
            high=0.5,
            where=f"row {int(row)}",
        ),
        Measure("grad(input), stray elements", stray, "their tokens got no gradient", high=0),
    ]


class _Copies:
    """An axis that repeats at most `most` positions, whose runs are spread over all of it."""

    def __init__(self, size: int, most: int) -> None:
        self.size, self.originals, self.sources = size, torch.arange(size), torch.arange(size)
        if size > most:
            starts = torch.linspace(0, size // RUN - 1, most // RUN, dtype=torch.float64).long()
            self.originals = (starts[:, None] * RUN + torch.arange(RUN)).flatten()
            self.sources %= most
            self.sources[self.originals] = torch.arange(most)

    def pick(self, x: Tensor, dim: int) -> Tensor:
        return x.index_select(dim, self.originals.to(x.device))

    def padded(self, x: Tensor, dim: int) -> Tensor:
        shape = [self.size if d == dim else size for d, size in enumerate(x.shape)]
        return x.new_zeros(shape).index_copy_(dim, self.originals, x)

    def enlarged(self, name: str, weight: Tensor, spec: LayerSpec) -> Tensor:
        if name == "fc2_weight":
            return self.padded(weight, 1)
        if not _has_a_row_a_channel(name, spec):
            return weight
        halves = weight.unflatten(0, (-1, len(self.originals)))  # A gated MLP has two.
        return halves[:, self.sources].flatten(0, 1)

    def reduced(self, name: str, gradient: Tensor, spec: LayerSpec) -> Tensor:
        if name == "fc2_weight":
            return self.pick(gradient, 1)
        if not _has_a_row_a_channel(name, spec):
            return gradient
        return self.pick(gradient.unflatten(0, (-1, self.size)), 1).flatten(0, 1)


def _has_a_row_a_channel(name: str, spec: LayerSpec) -> bool:
    return not isinstance(spec, Norm) and name.removeprefix("fc1_") in ("weight", "bias")


@lru_cache(maxsize=1)  # All targets run a case in a row.
def _linear_problem(layer: Sized, seed: int) -> Problem:
    """Drawn in strips, because a vocabulary's gradient in FP32 would take gigabytes."""
    spec, dtype, tokens = layer.spec, layer.precision.dtype, layer.tokens
    assert isinstance(spec, Linear)
    generator = torch.Generator().manual_seed(seed)
    recipe = layer.precision.recipe
    # TE's FP32 GEMMs are TF32, which holds BF16's values exactly.
    drawn_as = torch.bfloat16 if layer.precision == FP32 else dtype

    def gaussian(rows: int, columns: int, scale: float = 1.0, patches: bool = False) -> Tensor:
        matrix = torch.empty(rows, columns, dtype=drawn_as)
        for strip in matrix.split(256):
            values = torch.randn(strip.shape, generator=generator).mul_(scale)
            # With equal magnitudes, a block's scale would be as good as its neighbour's.
            strip.copy_(values * problems._patchwork(strip.shape, generator) if patches else values)
        return matrix.to(dtype)

    weights = {"weight": gaussian(spec.out, spec.width, spec.width**-0.5)}
    if spec.bias != "off":  # TE rounds the bias of an FP8 GEMM to BF16 even in FP32.
        weights["bias"] = gaussian(1, spec.out, Data.bias)[0].bfloat16().to(dtype)
    in_blocks = bool(recipe and recipe.blocks)
    x, dy = (gaussian(tokens, size, patches=in_blocks) for size in (spec.width, spec.out))
    return Problem(spec, weights, x, dy)


def _run(problem: Problem, target: Target, precision: Precision) -> Results:
    """Like `run_after_warmup`, but the results stay on the device."""
    module, recipe = target.build(problem.spec, problem.weights), precision.recipe
    if recipe and recipe.scaling == "delayed":
        deep = isinstance(problem.spec, LayerNormMLP)
        for _ in range(problems.WARMUP_STEPS if deep else 1):
            problem.run_on_device(target, module, recipe)
    return problem.run_on_device(target, module, recipe)


def _judge_linear(problem: Problem, got: Results, precision: Precision) -> list[Measure]:
    if precision.recipe and precision.recipe.stochastic:
        return linear_gemms.judge_statistically(problem, got, precision, STATISTICAL_STRIDE)
    return linear_gemms.judge_each_element(problem, got, precision, ELEMENT_STRIDE)

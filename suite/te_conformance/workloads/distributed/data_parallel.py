"""What data-parallel ranks share besides gradients: amax, and the bytes of FP8 parameters."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, distributed, nn

from te_conformance.spec import LayerNormLinear, Linear, Precision
from te_conformance.targets.base import Parts
from te_conformance.workloads.distributed.ranks import WORLD
from te_conformance.workloads.distributed.sharding import Shardable
from te_conformance.workloads.modules import problems
from te_conformance.workloads.modules.network import MAGNITUDES, Trace, numbered
from te_conformance.workloads.modules.problems import Data, Problem
from te_conformance.workloads.update.master_weights import MasterWeights

STEPS, HISTORY = 3, 2
_ARGUMENTS = {
    "autocast": ("recipe", "amax_reduction_group"),
    "fp8_autocast": ("fp8_recipe", "fp8_group"),
}
# In one buffer, each rank owns nothing of one weight, and the middle one is cut inside a row.
_STACK: list[Shardable] = [Linear(128, 384), LayerNormLinear(384, 256), Linear(256, 256)]
# The last repeats, so that delayed scales settle.
WEIGHT_MAGNITUDES = (0.5, 2.0, 2.0)


@cache
def group_of(size: int) -> Any:
    """A group with this rank in it, which is never the default group."""
    return distributed.new_subgroups(size)[0]


def amax_problem(layer: int, step: int, rank: int, precision: Precision, seed: int) -> Problem:
    """The larger input and the larger gradient move from rank to rank."""
    index = (layer + WORLD * step + rank) % len(MAGNITUDES)
    data = Data(input=MAGNITUDES[index], gradient=MAGNITUDES[-index])
    return problems.draw(Linear(64, 32), precision.dtype, (32,), data, seed + index)


def scales_in_groups(
    target: Parts, rank: int, precision: Precision, seed: int, region: str, sharing: list[str]
) -> Trace:
    """Each layer has a region of its own, in which amax is `shared`, `own` or `unreduced`."""
    autocast = target.part(region, *_ARGUMENTS[region])
    layers, regions = nn.ModuleList(), []
    for index, kind in enumerate(sharing):
        first = amax_problem(index, 0, 0, precision, seed)
        layers.append(target.build(first.spec, first.weights))
        recipe = target.part("DelayedScaling")(
            amax_history_len=HISTORY, reduce_amax=kind != "unreduced"
        )
        group = group_of(1 if kind == "own" else WORLD)
        regions.append(dict(zip(_ARGUMENTS[region], (recipe, group), strict=True)))
    traces = {}
    for step in range(STEPS):
        outputs, gradients = [], []
        for index, layer in enumerate(layers):
            batch = amax_problem(index, step, rank, precision, seed)
            with autocast(**regions[index]):
                outputs.append(layer(batch.x.to(target.device).requires_grad_()))
            gradients.append(batch.dy.to(target.device))
        for output, gradient in zip(outputs, gradients, strict=True):
            output.backward(gradient)
        states = target.scaling_state(layers).items()
        traces[step] = {f"{name} scale": state.scale.clone() for name, state in states}
    return numbered(traces)


def master_values(precision: Precision, seed: int, magnitude: float) -> Trace:
    return {
        f"{index}.{name}": weight
        for index, spec in enumerate(_STACK)
        for name, weight in _drawn(spec, precision, seed + 1 + index, magnitude).weights.items()
    }


def gathered_parameters(
    target: Parts, rank: int, precision: Precision, seed: int, owners: int, manual: bool
) -> Trace:
    """Trains FP8 parameters whose master weights are spread over groups of `owners` ranks."""
    drawn = [_drawn(spec, precision, seed, 1.0) for spec in _STACK]
    model = nn.Sequential(*(target.build(p.spec, p.weights, precision.recipe) for p in drawn))
    parameters = dict(model.named_parameters())
    names = {id(parameter): name for name, parameter in parameters.items()}
    masters = MasterWeights(target, parameters.values(), group_of(owners))
    batch = Problem(_STACK[0], {}, drawn[0].x, drawn[-1].dy)
    traces = {0: batch.run(target, model, precision.recipe)}
    for step, magnitude in enumerate(WEIGHT_MAGNITUDES, 1):
        values = master_values(precision, seed, magnitude)
        for shard in masters.shards:
            shard.master.copy_(shard.of(values[names[id(shard.parameter)]]))
        masters.write_back(manual)
        held = {name: _values(parameter) for name, parameter in parameters.items()}
        traces[step] = held | batch.run(target, model, precision.recipe)
    return numbered(traces)


def _drawn(spec: Shardable, precision: Precision, seed: int, size: float) -> Problem:
    return problems.draw(spec, precision.dtype, (128,), Data(weight=size), seed)


def _values(parameter: Any) -> Tensor:
    if hasattr(parameter, "quantize_"):
        return parameter.dequantize(dtype=torch.float32).detach()
    return parameter.detach().clone()

"""Trains a layer, and keeps a checkpoint and the next steps."""

from dataclasses import replace
from typing import Any, TypedDict

from torch import Tensor

from te_conformance.judge.measure import Measure
from te_conformance.spec import BF16, CURRENT, DELAYED, IN_BLOCKS, Linear, TransformerLayer
from te_conformance.spec.models import Sized
from te_conformance.spec.recipes import STOCHASTIC
from te_conformance.targets.base import Target
from te_conformance.workloads.modules import problems
from te_conformance.workloads.modules.problems import Data, Problem
from te_conformance.workloads.recording.job import Job, RecordedStep, Tensors, on_the_host
from te_conformance.workloads.recording.packing import is_large, repeated, unpack

STEPS_BEFORE, STEPS_AFTER = 6, 2
SEQUENCE = 64

# A Linear shows the smallest change in a GEMM, and a layer has every other kind of state.
# Stochastic rounding differs on every stack, and takes more elements to average out.
STOCK = [
    Sized(spec, 256, precision, type(spec).__name__)
    for precision in (BF16, DELAYED, CURRENT, *IN_BLOCKS)
    for side in [256 if precision in STOCHASTIC else 128]
    for spec in (Linear(side, side), TransformerLayer(128, 128, heads=2))
]


class Recorded(TypedDict):
    seed: int
    x: Tensor
    dy: Tensor
    model: dict[str, Any]
    optimizer: dict[str, Any]
    state: Tensors
    """What a load must restore, read from the running model and optimizer."""
    steps: list[RecordedStep]


def record(target: Target, layer: Sized, seed: int) -> Recorded:
    """The recorded steps follow the checkpoint without a load between them."""
    first = _draw(layer, seed)
    job = Job(target, layer, first.weights)
    for index in range(STEPS_BEFORE):
        job.step(replace(first, dy=first.dy.roll(index + 1, -1)), seed + index)
    model, optimizer = job.module.state_dict(), job.optimizer.state_dict()
    for tensor in [*job.parameters.values(), *job.moments().values()]:
        if is_large(tensor.shape):
            tensor.detach().copy_(repeated(tensor.detach(), tensor.shape))
    model, optimizer, state = on_the_host(model), on_the_host(optimizer), job.state()
    recorded = Recorded(
        seed=seed, x=first.x, dy=first.dy, model=model, optimizer=optimizer, state=state, steps=[]
    )
    for number in range(1, STEPS_AFTER + 1):
        recorded["steps"].append(job.step(recorded_batch(layer, recorded, number), seed + number))
    return recorded


def unpacked(content: bytes, layer: Sized) -> Recorded:
    recorded = unpack(content, most_elements=max(layer.weights, layer.activations, 2**22))
    parts = [set(recorded), *map(set, recorded["steps"])]
    if parts != [set(Recorded.__annotations__), *[set(RecordedStep.__annotations__)] * STEPS_AFTER]:
        raise ValueError("it has other parts")
    return recorded


def judge_finite(recorded: Recorded) -> Measure:
    tensors = [
        t for s in recorded["steps"] for t in (*s["results"].values(), *s["updated"].values())
    ]
    count = sum(int((~tensor.isfinite()).sum()) for tensor in tensors)
    return Measure("NaN and Inf", count, "no replay could be compared with them", high=0)


def _draw(layer: Sized, seed: int) -> Problem:
    attends = isinstance(layer.spec, TransformerLayer)
    tokens = (SEQUENCE, layer.tokens // SEQUENCE) if attends else (layer.tokens,)
    drawn = problems.draw(layer.spec, layer.precision.dtype, tokens, Data(), seed)
    return replace(drawn, x=repeated(drawn.x, drawn.x.shape), dy=repeated(drawn.dy, drawn.dy.shape))


def recorded_batch(layer: Sized, recorded: Recorded, number: int) -> Problem:
    """Gradients halve with each step, so that an amax that was not recorded shows."""
    return Problem(layer.spec, {}, recorded["x"].roll(number, 0), recorded["dy"] * 2.0**-number)

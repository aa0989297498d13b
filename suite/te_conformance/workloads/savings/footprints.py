"""Counts the bytes that layers hold, for each token and for each parameter.

Two numbers of tokens give both, and a warm-up leaves workspaces and caches out of the count.
"""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from te_conformance.judge.measure import Measure
from te_conformance.machine import memory
from te_conformance.reference import memory as needed
from te_conformance.spec.grid import Row
from te_conformance.spec.models import Size, SizedRow
from te_conformance.spec.options import NORMS
from te_conformance.store.results import Held
from te_conformance.targets.base import Parts, Target
from te_conformance.workloads.grid.blocks import HEADS, gaussian, size_of
from te_conformance.workloads.grid.training import Training
from te_conformance.workloads.grid.use import Batch

SAVED, TRAINED, EVALUATED = "between the passes", "after the backward pass", "after an evaluation"
BLOCKS = 2
SIZE = Size(256, 512, 128)
SHAPE = f"{SIZE.width} x {SIZE.out}"
# Room for what is not an activation or a matrix: biases, norms, scales, amax histories, statistics
# that are not offloaded. The smallest needless copy, in FP4, takes 128 and 0.5 bytes.
SPARE_FOR_A_TOKEN, SPARE_FOR_A_PARAMETER = 32, 0.25


class Bytes(NamedTuple):
    for_a_token: float
    """In one block."""
    for_a_parameter: float
    peak_for_a_token: float


Footprint = dict[str, Bytes]
"""By moment."""


@dataclass
class Layers:
    """Two blocks, as far as counting their bytes goes."""

    forward: Callable[[Tensor], Tensor]
    parameters: int
    clear_gradients: Callable[[], None]
    after_backward: Callable[[], None] = lambda: None


def footprint(
    target: Target, build: Callable[[], Layers], shape: tuple[int, ...], dtype: torch.dtype
) -> Footprint:
    """`shape` is that of the smaller input, with the batch on its second axis."""
    parameters = 0

    def moments(x: Tensor) -> Iterator[str]:
        nonlocal parameters
        layers = build()
        parameters = layers.parameters
        for step in ("first step", ""):
            # The product keeps the graph alive, and only the layers keep their input and output.
            loss = (layers.forward(x * 1) * x.detach()).sum()
            yield step + SAVED
            loss.backward()
            layers.after_backward()
            x.grad = None
            yield step + TRAINED
            del loss
            layers.clear_gradients()
        with torch.no_grad():
            layers.forward(x * 1)
        yield EVALUATED

    def counted(batches: int) -> dict[str, memory.Usage]:
        x = gaussian((shape[0], shape[1] * batches, *shape[2:]), 0)
        x = x.to(target.device, dtype).requires_grad_()
        target.reset()
        gc.collect()
        return memory.usages(moments(x), target.device)

    gc.freeze()
    gc.disable()  # What only the collector frees stays for many steps of a real job.
    try:
        _, small, large = map(counted, (1, 1, 2))
    finally:
        gc.enable()
        gc.unfreeze()
    tokens = BLOCKS * shape[0] * shape[1]
    return {
        moment: Bytes(
            (large[moment].kept - small[moment].kept) / tokens,
            (2 * small[moment].kept - large[moment].kept) / parameters,
            (_top(large[moment]) - _top(small[moment])) / tokens,
        )
        for moment in (SAVED, TRAINED, EVALUATED)
    }


def sized(row: Row) -> SizedRow:
    return (
        row
        if isinstance(row, SizedRow)
        else SizedRow(row.module, row.recipe, row.options, size=SIZE)
    )


def of_a_row(target: Parts, row: Row) -> Footprint:
    size = size_of(row)
    batch = 16 if row.has("tokens:2048") else 2  # Each group's input is large enough to offload.
    shape, dtype = (size.length, batch, size.width), row.precision.dtype
    with target.repeatable(row.merged("switches")):
        return footprint(target, partial(_blocks, target, row), shape, dtype)


def _blocks(target: Parts, row: Row) -> Layers:
    run = Training(target, row, seed=0)
    inputs: list[Tensor] = []
    if row.has("save_original_input"):  # It is for an input that something else keeps.
        for block in run.model.blocks:
            block.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))

    def forward(x: Tensor) -> Tensor:
        y = run.forward(Batch("", x, x, first=True, seed=0), run.recipe)
        if not torch.is_grad_enabled():
            inputs.clear()
        return y

    def after_backward() -> None:
        inputs.clear()
        for use in run.uses:
            use.after_backward(run)

    parameters = sum(part.numel() for _, _, parts in run.model.weights for part in parts)
    return Layers(forward, parameters, run.model.clear_gradients, after_backward)


def recorded(layer: str, row: Row, got: Footprint) -> Held:
    token, parameter, _ = (round(value, 2) for value in got[SAVED])
    return Held(
        layer=layer,
        recipe=row.recipe,
        options=", ".join(name for name in row.options if name not in row.plain.names),
        for_a_token=token,
        for_a_parameter=None if row.module in NORMS else parameter,
    )


def judge_leftovers(got: Footprint) -> Iterator[Measure]:
    for moment in (TRAINED, EVALUATED):
        why = "no activation is needed any more"
        held = got[moment].for_a_token
        yield Measure(f"bytes for each token {moment}", held, why, high=SPARE_FOR_A_TOKEN)


def judge(row: Row, got: Footprint, with_peak: bool, shards: int = 1) -> Iterator[Measure]:
    size = size_of(row)
    kept_by_the_caller = needed.WIDE * size.width * row.has("save_original_input")
    limit = needed.saved_for_each_token(row, size, HEADS) + kept_by_the_caller
    subject, why = f"bytes for each token {SAVED}", "what the backward pass reads, once"
    token, high = got[SAVED].for_a_token, limit + SPARE_FOR_A_TOKEN
    where = f"about {(token - limit) / size.width:.0f} more for each input feature"
    yield Measure(subject, token, why, high=high, best=limit, where=where * (token > high))
    yield from judge_leftovers(got)
    # A norm has too few parameters to tell them from its bookkeeping.
    for moment, held in got.items() if row.module not in NORMS else ():
        limit = needed.kept_for_each_parameter(row, moment == SAVED, moment == TRAINED) / shards
        why = "the weight, its gradient if it has one, and its two casts while they are needed"
        subject, high = f"bytes for each parameter {moment}", limit + SPARE_FOR_A_PARAMETER
        yield Measure(subject, held.for_a_parameter, why, high=high, best=limit)
    if with_peak:
        limit = needed.peak_for_each_token(row, size, HEADS, BLOCKS) + kept_by_the_caller
        why = f"what is saved, and {needed.WORKING_TENSORS} of the widest activation"
        peak = max(held.peak_for_a_token for held in got.values())
        yield Measure("peak bytes for each token", peak, why, high=limit)


def _top(usage: memory.Usage) -> int:
    return usage.kept + usage.peak

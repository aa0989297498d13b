"""Makes attention's dropout visible, and runs it under recompute."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from te_conformance.judge.dropout import judge_dropped
from te_conformance.judge.measure import Measure
from te_conformance.reference.arithmetic import Exact
from te_conformance.spec import Precision
from te_conformance.spec.attention import Call, Core
from te_conformance.targets.base import Parts
from te_conformance.workloads.attention.dot_product import AttentionPass, build, is_token
from te_conformance.workloads.modules.problems import Results

_LAYERS = _MICROBATCHES = _STEPS = 2


def compare(
    target: Parts, core: Core, call: Call, precision: Precision, seed: int
) -> list[Measure]:
    """With one channel for each key as values, the output is the weights after dropout."""
    step, module = AttentionPass.draw(core, call, precision, seed), build(target, core, call)
    for tokens, length in zip(call.keys.sequences, call.keys.lengths, strict=True):
        step.inputs["value"][tokens] = torch.eye(length, core.value_channels)[:, None]

    def run() -> Results:
        leaves = step.leaves(target.device)
        return step.backward(step.forward(module, leaves), leaves)

    def nonzero(results: Results) -> Tensor:
        return results["output"].unflatten(1, (core.heads, -1)) != 0

    runs = [run(), run()]
    kept, visible = torch.stack([*map(nonzero, runs)]), nonzero(step.solve(Exact()))
    measures = judge_dropped(~kept, visible.expand_as(kept), core.attention_dropout)
    with_padding = torch.zeros(step.dy.shape, dtype=torch.bool)
    with_padding[is_token(call.queries)] = kept[0]
    measures += replace(step, formula=replace(step.formula, kept=with_padding)).judge(runs[0])
    module.eval()
    with torch.no_grad():
        y = step.forward(module, step.leaves(target.device)).cpu().flatten(0, -2)
    lost = visible & ~nonzero({"output": y[is_token(call.queries)]})
    why = "dropout is for training only"
    return [*measures, Measure("evaluation, weights dropped", int(lost.sum()), why, high=0)]


class Tracker:
    """As Megatron's: attention draws from random numbers of its own, saved as bytes."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self.random: Any = torch.cuda if device.type == "cuda" else torch
        self.random.manual_seed(seed)
        self.states = {"model-parallel-rng": self.random.get_rng_state()}

    def get_states(self) -> dict[str, Tensor]:
        return dict(self.states)

    def set_states(self, states: dict[str, Tensor]) -> None:
        self.states = states

    @contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        outer = self.random.get_rng_state()
        self.random.set_rng_state(self.states[name])
        try:
            yield
        finally:
            self.states[name] = self.random.get_rng_state()
            self.random.set_rng_state(outer)


def train(
    target: Parts,
    step: AttentionPass,
    seed: int,
    tracker_seed: int | None,
    recompute: str | None = None,
) -> Results:
    """Steps through layers of attention and hidden dropout, with microbatches in flight."""
    tracker = None if tracker_seed is None else Tracker(target.device, tracker_seed)
    tracking = {"get_rng_state_tracker": lambda: tracker} if tracker else {}
    module = build(target, step.formula.core, step.formula.call, **tracking)
    # TE would register the tracker's states with every later CUDA graph.
    target.part("set_all_rng_states")({})
    torch.manual_seed(seed)

    def layer(*qkv: Tensor) -> Tensor:
        y = step.forward(module, qkv, checkpoint_core_attention=recompute == "core_attention")
        return qkv[0] + F.dropout(y, 0.25).view_as(qkv[0])

    run: Any = layer
    if recompute in ("reentrant", "not_reentrant"):
        run = partial(target.checkpoint, layer, use_reentrant=recompute == "reentrant", **tracking)

    def forward() -> tuple[Tensor, list[Tensor]]:
        y, key, value = leaves = step.leaves(target.device)
        for _ in range(_LAYERS):
            y = run(y, key, value)
        return y.flatten(-2), leaves

    return {
        f"step {i + 1}, microbatch {j + 1}: {name}": tensor
        for i in range(_STEPS)
        for j, started in enumerate([forward() for _ in range(_MICROBATCHES)])
        for name, tensor in step.backward(*started).items()
    }

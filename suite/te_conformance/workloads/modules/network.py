"""A small network, trained step by step, for runs that must agree bit for bit.

It has no attention, because attention's backward pass can be nondeterministic.
"""

import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from te_conformance.spec import LayerNormLinear, LayerNormMLP, Linear, ModuleSpec, Precision
from te_conformance.targets.base import Target
from te_conformance.workloads.modules import problems
from te_conformance.workloads.modules.problems import Data

Trace = dict[str, Tensor]
Forward = Callable[[Tensor], Tensor]

TOKENS, WIDTH = (32, 2), 64
PARTS: list[ModuleSpec] = [
    Linear(WIDTH, 96),
    LayerNormLinear(96, WIDTH),
    LayerNormMLP(WIDTH, 128),
    Linear(WIDTH, WIDTH),
]
# With the same magnitude at every step, a stale scale would be as good as a fresh one.
MAGNITUDES = [1.0, 6.0, 0.2, 30.0, 0.03, 2.5, 70.0]
# Large enough that a stale copy of a weight differs from a fresh one in every element.
UPDATE = 0.3


@dataclass(frozen=True)
class Batch:
    x: Tensor
    dy: Tensor


class SmallNetwork:
    def __init__(self, target: Target, precision: Precision, seed: int, **options: Any) -> None:
        """Omits modules that the target lacks. `options` are passed to its `build`."""
        self.target, self.precision, self.seed = target, precision, seed
        specs = [spec for spec in PARTS if type(spec) in target.modules]
        if len(specs) < len(PARTS):
            specs = [PARTS[-1]] * 2
        drawn = (
            problems.draw(spec, precision.dtype, TOKENS, Data(), seed + i)
            for i, spec in enumerate(specs)
        )
        self.model = nn.Sequential(*(target.build(p.spec, p.weights, **options) for p in drawn))

    def batch(self, index: int) -> Batch:
        generator = torch.Generator().manual_seed(self.seed + 100 + index)
        x, dy = (
            (torch.randn(*TOKENS, WIDTH, generator=generator) * MAGNITUDES[i % len(MAGNITUDES)]).to(
                self.target.device, self.precision.dtype
            )
            for i in (index, 3 * index + 1)
        )
        return Batch(x.requires_grad_(), dy)

    def forward(self, x: Tensor, **options: object) -> Tensor:
        with self.target.autocast(self.precision.recipe):
            return self.through_parts(x, **options)

    def through_parts(self, x: Tensor, **options: object) -> Tensor:
        for part in self.model:
            x = part(x, **options)
        return x

    def run(self, index: int, forward: Forward | None = None) -> Trace:
        """One forward and backward pass. Parameter gradients accumulate."""
        batch = self.batch(index)
        return self.backward(batch, (forward or self.forward)(batch.x))

    def backward(self, batch: Batch, y: Tensor) -> Trace:
        y.backward(batch.dy)
        assert batch.x.grad is not None
        return {"output": y.detach().clone(), "grad(input)": batch.x.grad.clone()}

    def step(self, index: int, forward: Forward | None = None) -> Trace:
        return self.run(index, forward) | self.update()

    def train(self, steps: Iterable[int], forward: Forward | None = None) -> Trace:
        """Returns each step's outputs, gradients and updated scales."""
        return numbered({index: self.step(index, forward) | self.scales() for index in steps})

    def gradients(self) -> Trace:
        named = self.model.named_parameters()
        return {f"grad({name})": p.grad.clone() for name, p in named if p.grad is not None}

    @torch.no_grad()
    def update(self) -> Trace:
        """Applies the gradients, clears them and returns them."""
        gradients = self.gradients()
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.sub_(parameter.grad.sign() * parameter.abs().mean() * UPDATE)
        self.model.zero_grad()
        return gradients

    @torch.no_grad()
    def evaluate(self, index: int, forward: Forward | None = None) -> Tensor:
        self.model.eval()
        y = (forward or self.forward)(self.batch(index).x)
        self.model.train()
        return y

    def scales(self) -> Trace:
        return {
            f"{name} {field}": tensor.clone()
            for name, state in self.target.scaling_state(self.model).items()
            for field, tensor in vars(state).items()
        }

    def save(self) -> bytes:
        file = io.BytesIO()
        torch.save(self.model.state_dict(), file)
        return file.getvalue()

    def load(self, saved: bytes) -> None:
        # Without map_location, every rank would load onto the saving rank's GPU.
        state = torch.load(io.BytesIO(saved), map_location="cpu", weights_only=False)
        self.target.restore(self.model, state)


class NetworkBuilder:
    """Builds identical networks, one after the other: TE's global state allows one at a time."""

    def __init__(self, target: Target, precision: Precision, seed: int) -> None:
        self.target, self.precision, self.seed = target, precision, seed

    def __call__(self, **options: Any) -> SmallNetwork:
        self.target.reset()
        return SmallNetwork(self.target, self.precision, self.seed, **options)


def numbered(traces: dict[int, Trace]) -> Trace:
    return {f"step {i}, {name}": t for i, trace in traces.items() for name, t in trace.items()}

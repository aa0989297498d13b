"""Trains a language model and records its losses, scales and amaxes."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from te_conformance.spec import Precision
from te_conformance.workloads.language import sequences
from te_conformance.workloads.language.gpt import LanguageModel, Size

SEED = 1234
PROMPTS, GIVEN, GENERATED = 32, 8, 24
LAST_STEPS = 10


class Trainer:
    def __init__(self, model: LanguageModel, seed: int = SEED) -> None:
        self.model = model
        self.optimizer = self.new_optimizer()
        self.generator = torch.Generator().manual_seed(seed)

    def new_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.model.parameters(), lr=self.model.size.learning_rate)

    def batch(self) -> Tensor:
        size = self.model.size
        drawn = sequences.draw(size.batch, size.length + 1, self.generator)
        return drawn.to(self.model.target.device)

    def step(self, batch: Tensor) -> Tensor:
        loss = self.model.loss(batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


@dataclass(frozen=True)
class Run:
    losses: list[float]
    scales: dict[str, Tensor]
    """Each delayed-scaled operand's scale after each step."""
    amaxes: dict[str, Tensor]
    continued: int
    """How many of the prompts were continued without one wrong token."""
    weights: dict[str, Tensor]

    @property
    def peaks(self) -> dict[str, Tensor]:
        """Each operand's largest scaled value at every step but the first."""
        return {name: scales[:-1] * self.amaxes[name][1:] for name, scales in self.scales.items()}

    @property
    def final_loss(self) -> float:
        return fmean(self.losses[-LAST_STEPS:])


Trained = Callable[[Size, Precision], Run]


def train(trainer: Trainer, progress: Callable[[str], None], seed: int = SEED) -> Run:
    model, steps = trainer.model, trainer.model.size.steps
    losses, scales, amaxes = [], [], []
    for step in range(1, steps + 1):
        losses.append(trainer.step(trainer.batch()).item())
        states = model.target.scaling_state(model)
        scales.append({name: state.scale.clone() for name, state in states.items()})
        amaxes.append({name: state.history[-1].clone() for name, state in states.items()})
        progress(f"step {step}/{steps}, loss {losses[-1]:.3f}")
    named = model.named_parameters()  # `float` dequantizes an FP8 parameter.
    weights = {name: p.detach().float().to("cpu", p.dtype) for name, p in named if p.numel()}
    return Run(losses, _by_name(scales), _by_name(amaxes), count_continued(model, seed), weights)


def _by_name(steps: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([step[name] for step in steps]).cpu() for name in steps[0]}


def count_continued(model: LanguageModel, seed: int = SEED) -> int:
    generator = torch.Generator().manual_seed(seed + 1)
    wanted = sequences.draw(PROMPTS, GIVEN + GENERATED, generator).to(model.target.device)
    got = model.eval().generate(wanted[:, :GIVEN], GENERATED)
    return int((got == wanted[:, GIVEN:]).all(dim=1).sum())

"""The work that benchmarks time. Raise a workload's `version` whenever what it does changes.

A workload that is added, renamed or removed needs a line in `store/upgrades.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from te_conformance.spec import (
    Format,
    GroupedLinear,
    LayerNormLinear,
    LayerNormMLP,
    Linear,
    ModuleSpec,
    Norm,
    Precision,
)
from te_conformance.targets.base import Casts, Fp8Weights, Gemms, Parts, Target
from te_conformance.timing.timer import Rounds
from te_conformance.workloads.language import gpt, megatron, sequences
from te_conformance.workloads.language.megatron_blocks import Heads, core_attention
from te_conformance.workloads.language.training import GENERATED, GIVEN, Trainer


@dataclass(frozen=True)
class Job:
    call: Callable[[], Tensor]
    """Returns something that it computed."""
    weight_bytes: int | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    precision: Precision

    version: ClassVar[int] = 1
    rounds: ClassVar[Rounds] = Rounds(warmup=5, timed=20)
    unit: ClassVar[str] = "TFLOP/s"

    @property
    def amount(self) -> float:
        """What one call does, in `unit` times seconds. 0 where no rate makes sense."""
        raise NotImplementedError

    def prepare(self, target: Target, seed: int) -> Job:
        raise NotImplementedError

    def __str__(self) -> str:
        return f"{self.name}-{self.precision}"


@dataclass(frozen=True)
class Gemm(Workload):
    """One of a Linear's three GEMMs, on operands that are already cast."""

    role: str
    tokens: int
    linear: Linear

    rounds = Rounds(warmup=5, timed=20, kernel=True)

    @property
    def amount(self) -> float:
        return 2e-12 * self.tokens * self.linear.width * self.linear.out

    def prepare(self, target: Target, seed: int) -> Job:
        assert isinstance(target, Gemms)
        m, k, n = self.tokens, self.linear.width, self.linear.out
        rows, depth, columns = {"fprop": (m, k, n), "dgrad": (m, n, k), "wgrad": (n, m, k)}[
            self.role
        ]
        draw, recipe = _drawer(target, self.precision, seed), self.precision.recipe
        forward = self.role == "fprop"
        formats: tuple[Format, Format] | None = None
        if recipe:
            formats = (recipe.format_of("input" if forward else "gradient"), "E4M3")
        return Job(target.gemm(draw(rows, depth), draw(columns, depth), formats, fast=forward))


@dataclass(frozen=True)
class Cast(Workload):
    """A square matrix to FP8 and its transpose, with the amax."""

    side: int

    rounds = Rounds(warmup=5, timed=20, kernel=True)
    unit = "GB/s"

    @property
    def amount(self) -> float:
        """The least that must move: one read, and one copy written."""
        return 1e-9 * self.side**2 * (self.precision.dtype.itemsize + 1)

    def prepare(self, target: Target, seed: int) -> Job:
        assert isinstance(target, Casts)
        x, recipe = (
            _drawer(target, self.precision, seed)(self.side, self.side),
            self.precision.recipe,
        )
        scale = torch.ones((), device=x.device) if recipe and recipe.scaling == "delayed" else None
        return Job(lambda: target.cast(x, "E4M3", scale).copies[0])


@dataclass(frozen=True)
class Pass(Workload):
    """A module's forward and backward pass."""

    spec: ModuleSpec
    tokens: tuple[int, int]
    unfused: bool = False
    """Whether to build it from separate modules."""

    @property
    def amount(self) -> float:
        weights = sum(s[0] * s[1] for s in self.spec.parameters().values() if len(s) == 2)
        return 6e-12 * weights * self.tokens[0] * self.tokens[1]

    def prepare(self, target: Target, seed: int) -> Job:
        draw = _drawer(target, self.precision, seed)

        def build(spec: ModuleSpec | None) -> nn.Module:
            if spec is None:
                return nn.GELU(approximate="tanh")
            shapes = spec.parameters().items()
            return target.build(spec, {name: draw(*s) / s[-1] ** 0.5 for name, s in shapes})

        module = nn.Sequential(*map(build, _parts(self.spec) if self.unfused else [self.spec]))
        x = draw(*self.tokens, self.spec.width)
        dy = draw(*self.tokens, getattr(self.spec, "out", self.spec.width))
        return _both_passes(target, self.precision, module, [x], dy)


@dataclass(frozen=True)
class TrainingStep(Workload):
    """A training step of the GPT, optimizer included."""

    size: gpt.Size

    rounds = Rounds(warmup=10, timed=30)
    unit = "tokens/s"

    @property
    def amount(self) -> float:
        return self.size.batch * self.size.length

    def prepare(self, target: Target, seed: int) -> Job:
        trainer = Trainer(gpt.GPT(target, self.size, self.precision, seed, on_device=True), seed)
        batch = trainer.batch()
        return Job(lambda: trainer.step(batch))


@dataclass(frozen=True)
class Generation(Workload):
    """Greedy generation without a key-value cache. Under a recipe the weights are stored in FP8."""

    size: gpt.Size

    rounds = Rounds(warmup=1, timed=6)
    unit = "tokens/s"

    @property
    def amount(self) -> float:
        return self.size.batch * GENERATED

    def prepare(self, target: Target, seed: int) -> Job:
        assert isinstance(target, Fp8Weights)
        # Drawn on the CPU: the model is small, and a draw on the GPU would add to its peak memory.
        with torch.no_grad():  # With gradients on, TE would store a transposed copy as well.
            model = gpt.GPT(target, self.size, self.precision, seed, self.precision.recipe).eval()
        prompts = sequences.draw(self.size.batch, GIVEN, torch.Generator().manual_seed(seed))
        prompts = prompts.to(target.device)
        return Job(lambda: model.generate(prompts, GENERATED), target.weight_bytes(model))


@dataclass(frozen=True)
class BlockStep(Workload):
    """A training step of Megatron's blocks: two microbatches and the update."""

    size: megatron.Size
    setup: megatron.Setup

    rounds = TrainingStep.rounds
    unit = "tokens/s"

    @property
    def amount(self) -> float:
        return self.size.batch * self.size.length

    def prepare(self, target: Target, seed: int) -> Job:
        trainer = self.new_trainer(target, seed)
        batch = trainer.batch()
        return Job(lambda: trainer.step(batch))

    def new_trainer(self, target: Target, seed: int) -> megatron.MegatronTrainer:
        assert isinstance(target, Parts)
        model = megatron.MegatronGPT(target, self.size, self.setup, seed, on_device=True)
        return megatron.MegatronTrainer(model, seed)


@dataclass(frozen=True)
class Update(BlockStep):
    """That step's update alone: clipping, FusedAdam and the cast into the model's parameters."""

    rounds = Workload.rounds

    @property
    def amount(self) -> float:
        return 0

    def prepare(self, target: Target, seed: int) -> Job:
        trainer = self.new_trainer(target, seed)
        draw = _drawer(target, self.precision, seed)
        for parameter in trainer.parameters:  # Their norm is over 1, so they are clipped.
            parameter.main_grad = draw(*parameter.shape)

        def call() -> Tensor:
            trainer.update()
            return trainer.masters.shards[0].master

        return Job(call)


@dataclass(frozen=True)
class CoreAttention(Workload):
    """Causal attention's forward and backward pass, by the backend that TE chooses."""

    heads: Heads
    length: int

    @property
    def amount(self) -> float:
        """Half of the scores are masked, and the backward pass is twice the forward one."""
        channels = self.heads.key_channels + self.heads.value_channels
        return 3e-12 * self.length**2 * self.heads.queries * channels

    def prepare(self, target: Target, seed: int) -> Job:
        assert isinstance(target, Parts)
        heads, module = self.heads, core_attention(target, self.heads)
        draw = partial(_drawer(target, self.precision, seed), self.length, 1)
        inputs = [
            draw(heads.queries, heads.key_channels),
            draw(heads.groups, heads.key_channels),
            draw(heads.groups, heads.value_channels),
        ]
        dy = draw(heads.queries * heads.value_channels)
        return _both_passes(target, self.precision, module, inputs, dy)


@dataclass(frozen=True)
class GroupedGemm(Workload):
    """A GroupedLinear's forward and backward pass."""

    rows: tuple[int, ...]
    """Each expert's tokens."""
    linear: Linear

    @property
    def amount(self) -> float:
        return 6e-12 * sum(self.rows) * self.linear.width * self.linear.out

    def prepare(self, target: Target, seed: int) -> Job:
        draw, width, out = _drawer(target, self.precision, seed), self.linear.width, self.linear.out
        spec = GroupedLinear(width, out, self.rows, bias="off")
        module = target.build(
            spec, {n: draw(*s) / width**0.5 for n, s in spec.parameters().items()}
        )
        x, dy = draw(sum(self.rows), width), draw(sum(self.rows), out)
        return _both_passes(target, self.precision, module, [x], dy, list(self.rows))


def _both_passes(
    target: Target,
    precision: Precision,
    module: nn.Module,
    inputs: list[Tensor],
    dy: Tensor,
    *arguments: object,
) -> Job:
    for x in inputs:
        x.requires_grad_()

    def call() -> Tensor:
        module.zero_grad()
        for x in inputs:
            x.grad = None
        with target.autocast(precision.recipe):
            y = module(*inputs, *arguments)
        y.backward(dy)
        return y.detach()

    return Job(call)


def _drawer(target: Target, precision: Precision, seed: int) -> Callable[..., Tensor]:
    """Random data: zeros draw less power, and so run at a higher clock than real work."""
    generator = torch.Generator(target.device).manual_seed(seed)
    return lambda *shape: torch.randn(
        shape, generator=generator, dtype=precision.dtype, device=target.device
    )


def _parts(spec: ModuleSpec) -> list[ModuleSpec | None]:
    """The unfused parts of a module. None stands for the activation."""
    if isinstance(spec, LayerNormLinear):
        return [Norm(spec.width), Linear(spec.width, spec.out)]
    assert isinstance(spec, LayerNormMLP)
    return [Norm(spec.width), Linear(spec.width, spec.ffn), None, Linear(spec.ffn, spec.width)]

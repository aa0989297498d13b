"""A small GPT whose layers come from the target."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from te_conformance.spec import Precision, Recipe, TransformerLayer
from te_conformance.targets.base import Target
from te_conformance.workloads.language.sequences import VOCABULARY

WEIGHT_STD = 0.023  # TE's default.
ROW_MULTIPLE = 16  # FP8 GEMMs need the token count to be a multiple of this.


@dataclass(frozen=True)
class Size:
    name: str
    width: int
    heads: int
    layers: int
    length: int
    batch: int
    learning_rate: float
    steps: int

    @property
    def layer(self) -> TransformerLayer:
        return TransformerLayer(self.width, 4 * self.width, self.heads, layout="bshd")

    def __str__(self) -> str:
        return self.name


SMALL = Size("small", 128, heads=4, layers=2, length=32, batch=20, learning_rate=3e-3, steps=110)
STANDARD = Size(
    "standard", 768, heads=12, layers=4, length=256, batch=16, learning_rate=3e-4, steps=60
)
LARGE = Size("large", 2048, heads=16, layers=12, length=256, batch=32, learning_rate=3e-4, steps=60)


class LanguageModel(nn.Module):
    """Maps [batch, sequence] tokens to their logits."""

    def __init__(self, target: Target, size: Size, precision: Precision) -> None:
        super().__init__()
        self.target, self.size, self.precision = target, size, precision

    def loss(self, sequences: Tensor) -> Tensor:
        return F.cross_entropy(self(sequences[:, :-1]).flatten(0, 1), sequences[:, 1:].flatten())

    @torch.no_grad()
    def generate(self, prompts: Tensor, count: int) -> Tensor:
        """Greedy continuations. The causal mask hides the padding on the right."""
        given = prompts.shape[1]
        tokens = F.pad(prompts, (0, count + -(given + count) % ROW_MULTIPLE))
        for position in range(given, given + count):
            tokens[:, position] = self(tokens)[:, position - 1].argmax(-1)
        return tokens[:, given : given + count]


class GPT(LanguageModel):
    """The layers run in `precision`; embeddings and head stay FP32.

    Weights are drawn on the CPU, so one seed gives one model on every target and device. A
    benchmark needs only their distribution, and draws them `on_device`, which is far quicker.
    """

    def __init__(
        self,
        target: Target,
        size: Size,
        precision: Precision,
        seed: int,
        stored_as: Recipe | None = None,
        trained: Mapping[str, Tensor] | None = None,
        on_device: bool = False,
    ) -> None:
        super().__init__(target, size, precision)
        generator = torch.Generator(target.device if on_device else "cpu").manual_seed(seed)

        def weight(name: str, shape: tuple[int, ...]) -> Tensor:
            return trained[name] if trained else _initial(name, shape, generator)

        def table(name: str, rows: int) -> nn.Parameter:
            return nn.Parameter(weight(name, (rows, size.width)).to(target.device, copy=True))

        def layer(index: int) -> nn.Module:
            weights = {
                name: weight(f"layers.{index}.{name}", shape).to(precision.dtype)
                for name, shape in size.layer.parameters().items()
            }
            return target.build(size.layer, weights, stored_as)

        self.tokens = table("tokens", VOCABULARY)
        self.positions = table("positions", size.length)
        self.head = table("head", VOCABULARY)
        self.layers = nn.Sequential(*map(layer, range(size.layers)))

    def forward(self, tokens: Tensor) -> Tensor:
        x = F.embedding(tokens, self.tokens) + self.positions[: tokens.shape[1]]
        with self.target.autocast(self.precision.recipe):
            x = self.layers(x.to(self.precision.dtype))
        return F.linear(F.layer_norm(x.float(), x.shape[-1:]), self.head)


def _initial(name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    if len(shape) == 2:
        return torch.randn(shape, generator=generator, device=generator.device).mul_(WEIGHT_STD)
    return torch.full(shape, float(name.endswith("weight")), device=generator.device)

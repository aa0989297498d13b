"""Training steps whose every bit is the same on each healthy GPU of one model.

Attention is spelled out and there is no embedding, because their kernels add atomically.
"""

import math

import torch
from torch import Tensor, nn

from te_conformance.spec import LayerNormLinear, LayerNormMLP, Linear, ModuleSpec, Precision
from te_conformance.targets.base import Target

LAYERS, SEQUENCES, CHANNELS = 2, 4, 64
LEARNING_RATE = 1e-3


def train(
    target: Target, precision: Precision, width: int, steps: int, seed: int
) -> tuple[Tensor, Tensor]:
    """Each step's loss, and its checksums of the output and of every gradient."""
    generator = torch.Generator(target.device).manual_seed(seed)

    def gaussian(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=target.device).to(precision.dtype)

    def build(spec: ModuleSpec) -> nn.Module:
        weights = {
            name: gaussian(*shape) / (shape[1] ** 0.5 if len(shape) == 2 else 1)
            for name, shape in spec.parameters().items()
        }
        return target.build(spec, weights)

    specs: list[ModuleSpec] = [
        LayerNormLinear(width, 3 * width, "off"),
        Linear(width, width, "off"),
        LayerNormMLP(width, 2 * width, "off", "RMSNorm", activation="swiglu"),
    ]
    layers = [[*map(build, specs)] for _ in range(LAYERS)]
    parameters = [p for layer in layers for part in layer for p in part.parameters() if p.numel()]
    losses, checksums = [], []
    for _ in range(steps):
        given = x = gaussian(SEQUENCES, width // 2, width)
        with target.autocast(precision.recipe):
            for qkv, projection, mlp in layers:
                x = x + projection(_attend(qkv(x)))
                x = x + mlp(x)
        loss = (x - given.roll(1, -1)).float().square().mean()
        loss.backward()
        with torch.no_grad():
            gradients = [p.grad for p in parameters if p.grad is not None]
            losses.append(loss.detach())
            checksums.append(torch.stack([_checksum(t) for t in (x.detach(), *gradients)]))
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.sub_(gradient.sign(), alpha=LEARNING_RATE)
                parameter.grad = None
    return torch.stack(losses).cpu(), torch.stack(checksums).cpu()


def _attend(qkv: Tensor) -> Tensor:
    query, key, value = qkv.unflatten(-1, (3, -1, CHANNELS)).permute(2, 0, 3, 1, 4)
    scores = query @ key.transpose(-1, -2) / math.sqrt(CHANNELS)
    return (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)


def _checksum(x: Tensor) -> Tensor:
    return x.contiguous().view(torch.int16).sum(dtype=torch.int64)

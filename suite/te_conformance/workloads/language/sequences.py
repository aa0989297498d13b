"""The task: continue `(start + stride * i) mod 96`, with a stride from 1 to 6."""

import math

import torch
from torch import Tensor

VOCABULARY = 96
STRIDES = 6

LOSS_WITHOUT_ATTENTION = math.log(STRIDES)
"""The best loss without attention: a single token does not reveal the stride."""


def loss_floor(length: int) -> float:
    """The first stride is unpredictable, so a lower mean loss means that future tokens leak."""
    return math.log(STRIDES) / length


def draw(count: int, length: int, generator: torch.Generator) -> Tensor:
    start = torch.randint(VOCABULARY, (count, 1), generator=generator)
    stride = torch.randint(1, STRIDES + 1, (count, 1), generator=generator)
    return (start + stride * torch.arange(length)) % VOCABULARY

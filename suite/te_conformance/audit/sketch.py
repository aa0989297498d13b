"""Keeps a model's gradients or outputs in a few megabytes, to measure the distance between two."""

from functools import cache

import torch
from torch import Tensor

SIZE = 1048573  # A prime, so that no matrix's rows line up. A norm comes out within about 0.1%.


class Sketch:
    """A count sketch: a long vector, folded up with random signs. A short one keeps its norm."""

    def __init__(self, length: int, device: torch.device) -> None:
        self.sums = torch.zeros(min(length, 2 * SIZE), device=device)

    def add(self, x: Tensor, offset: int) -> None:
        """Adds `x` to the vector, from `offset` on."""
        start, signs = offset % SIZE, _signs(self.sums.device)
        for number, part in enumerate(x.detach().flatten().split(SIZE)):
            shift = hash((offset, number)) % SIZE  # Integers hash alike in every process.
            self.sums[start : start + len(part)] += part.to(signs) * signs[shift:][: len(part)]


@cache
def _signs(device: torch.device) -> Tensor:
    drawn = torch.randint(2, (2 * SIZE,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (2.0 * drawn - 1).to(device, torch.float32)

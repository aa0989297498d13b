"""Fills a GPU's free memory with patterns, and reads them back."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

CHUNK_WORDS = 2**24  # 128 MiB, so that temporaries fit in what is left free.
SHARE_OF_FREE = 0.9
CPU_BYTES = 2**23
_ALTERNATING = 0x5555_5555_5555_5555

# Each bit is set and cleared, beside equal and opposite neighbours. A word that holds its own
# number shows two addresses that reach one cell.
PATTERNS: dict[str, Callable[[Tensor], Tensor]] = {
    "zeros": torch.zeros_like,
    "ones": lambda number: torch.full_like(number, -1),
    "0101": lambda number: torch.full_like(number, _ALTERNATING),
    "1010": lambda number: torch.full_like(number, ~_ALTERNATING),
    "own number": lambda number: number ^ number << 32,
    "inverted number": lambda number: ~(number ^ number << 32),
}


class Sweep(NamedTuple):
    bytes: int
    wrong_words: int = 0
    where: str = ""


def sweep(device: torch.device) -> Sweep:
    torch.cuda.empty_cache()
    try:
        return _sweep(_allocate(device))
    finally:
        torch.cuda.empty_cache()


def _allocate(device: torch.device) -> list[Tensor]:
    free = torch.cuda.mem_get_info()[0] if device.type == "cuda" else CPU_BYTES
    words = int(free * SHARE_OF_FREE) // 8
    size = min(CHUNK_WORDS, words // 64)
    return [torch.empty(size, dtype=torch.int64, device=device) for _ in range(words // size)]


def _sweep(chunks: list[Tensor]) -> Sweep:
    total = sum(chunk.nbytes for chunk in chunks)
    offsets = torch.arange(len(chunks[0]), device=chunks[0].device)
    for name, pattern in PATTERNS.items():
        # All is written before any is read, so that no cache answers for the memory.
        for index, chunk in enumerate(chunks):
            chunk.copy_(pattern(offsets + index * len(chunk)))
        for index, chunk in enumerate(chunks):
            wanted = pattern(offsets + index * len(chunk))
            if len(places := (chunk != wanted).nonzero()):
                first = int(places[0])
                got, right = (int(words[first]) % 2**64 for words in (chunk, wanted))
                at = f"{chunk.data_ptr() + 8 * first:#x}"
                return Sweep(total, len(places), f"{name} at {at}: {got:#x} should be {right:#x}")
    return Sweep(total)

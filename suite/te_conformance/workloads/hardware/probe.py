"""Measures the FP8 GEMM accumulator's width and rounding with two- and three-term dot products."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from te_conformance.reference.accumulator import ADA, BLACKWELL, HOPPER, Accumulator

Gemm = Callable[[Tensor, Tensor, bool], Tensor]
"""`a @ b.T` in FP32, for E5M2 values `a` and E4M3 values `b`, with fast accumulation or not."""

K = 512
BIG = 2.0**22
MOST_BITS = 36


@dataclass(frozen=True)
class Adder:
    bits: int
    """Accumulator width: the fraction bits kept below the largest term."""
    block: int
    """How many terms are added at once."""
    rounding: str
    promotion: int | None
    """The interval of promotion to FP32. None without promotion, or at FP32 precision already."""
    fast_promotion: int | None

    @classmethod
    def of(cls, model: Accumulator) -> "Adder":
        return cls(model.fraction_bits, model.block, "toward zero", model.promotion, None)

    def __str__(self) -> str:
        def every(interval: int | None) -> str:
            return f"every {interval}" if interval else "not seen"

        return (
            f"{self.bits} fraction bits, block size {self.block}, rounds {self.rounding}, "
            f"promotion {every(self.promotion)} (fast: {every(self.fast_promotion)})"
        )


def published(capability: tuple[int, int]) -> Adder | None:
    by_major = {9: HOPPER, 10: BLACKWELL, 12: BLACKWELL}
    model = ADA if capability == (8, 9) else by_major.get(capability[0])
    return Adder.of(model) if model else None


def probe(gemm: Gemm) -> Adder:
    def first(
        tried: Iterable[int],
        terms: Callable[[int], dict[int, float]],
        holds: Callable[[float], bool],
        fast: bool = False,
    ) -> int | None:
        sums = _sums(gemm, [terms(n) for n in tried], fast)
        return next((n for n, total in zip(tried, sums, strict=True) if holds(total)), None)

    # Width: a small term between two that cancel is lost when it is below the last kept bit.
    lost = first(
        range(1, MOST_BITS + 1), lambda n: {0: BIG, 1: BIG / 2**n, 2: -BIG}, lambda s: s == 0
    )
    bits = (lost or MOST_BITS + 1) - 1
    # Block size: after the cancellation, a tiny term survives only in a later block.
    tiny = BIG / 2 ** min(bits + 2, MOST_BITS)
    block = first(range(2, 129), lambda n: {0: BIG, 1: -BIG, n: tiny}, lambda s: s != 0) or K
    # Rounding mode: 0.75 ULP either rounds up or is truncated.
    [rounded] = _sums(gemm, [{0: BIG, min(block, K - 1): 0.75 * BIG / 2 ** min(bits, 23)}], False)

    def promotion(fast: bool) -> int | None:
        """Added to a large sum, a tiny term survives only after a promotion restarts the chain."""
        if bits + 2 > 23:
            return None
        return first(range(16, K, 16), lambda n: {0: BIG, n: tiny}, lambda s: s > BIG, fast)

    rounding = "to nearest" if rounded > BIG else "toward zero"
    return Adder(bits, block if block > 2 else 1, rounding, promotion(False), promotion(True))


def _sums(gemm: Gemm, rows: list[dict[int, float]], fast: bool) -> list[float]:
    """Each row gives its terms by position. The sums are the diagonal of one GEMM."""
    a, b = torch.zeros(2, len(rows) + -len(rows) % 16, K)
    for row, terms in enumerate(rows):
        for position, term in terms.items():
            # Both factors are normal numbers.
            b[row, position] = 2.0 ** min(max(math.frexp(term)[1] - 8, -6), 8)
            a[row, position] = term / b[row, position]
    return gemm(a, b, fast).diagonal()[: len(rows)].tolist()

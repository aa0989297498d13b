"""A bit-exact model of FP8 tensor core accumulation.

The model and its parameters are those of Khattak and Mikaitis (arXiv:2512.07004) and of Xie et al.
(arXiv:2511.10909). Products are exact. A block of them and the running sum are aligned to their
largest exponent, truncated, added exactly, and the sum is truncated again.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from te_conformance.reference.formats import E4M3, Fp8Format, power_of_two_below, truncate


@dataclass(frozen=True)
class Accumulator:
    block: int
    """Products that one instruction adds at once."""
    fraction_bits: int
    """Fraction bits kept after aligning to a block's largest exponent."""
    result_bits: int
    promotion: int | None
    """Without fast accumulation, the sum moves to FP32 after this many products."""

    def dot(
        self,
        a: Tensor,
        b: Tensor,
        start: Tensor | None = None,
        formats: tuple[Fp8Format, Fp8Format] = (E4M3, E4M3),
    ) -> Tensor:
        """Dot product of FP8 values over the last axis, without promotion. Other axes broadcast."""
        a, b = a.double(), b.double()
        total = torch.zeros((), dtype=torch.float64) if start is None else start.double()
        blocks = (
            x.split(self.block, -1) for x in (a, b, _unit(a, formats[0]), _unit(b, formats[1]))
        )
        for a_block, b_block, a_unit, b_unit in zip(*blocks, strict=True):
            # Products are not normalized, so a product's exponent is the sum of its factors'.
            largest = torch.maximum((a_unit * b_unit).amax(-1), power_of_two_below(total))
            grid = torch.where(largest > 0, largest, 1) / 2**self.fraction_bits
            steps = (a_block * b_block).div_(grid[..., None]).trunc_().sum(-1)
            total = truncate((steps + (total / grid).trunc()) * grid, self.result_bits)
        return total

    def gemm(
        self, a: Tensor, b: Tensor, fast: bool, formats: tuple[Fp8Format, Fp8Format] = (E4M3, E4M3)
    ) -> Tensor:
        """`a @ b.T` of FP8 values, in FP32."""
        chain = self.chain(a.shape[-1], fast)
        rows = max(1, _PRODUCTS_AT_ONCE // (len(b) * self.block))
        result = torch.zeros(len(a), len(b))
        for a_rows, result_rows in zip(a.split(rows), result.split(rows), strict=True):
            for a_part, b_part in zip(a_rows.split(chain, -1), b.split(chain, -1), strict=True):
                result_rows += self.dot(a_part[:, None], b_part, formats=formats).float()
        return result

    def chain(self, k: int, fast: bool) -> int:
        """How many products are accumulated before promotion to FP32."""
        return k if fast or self.promotion is None else min(k, self.promotion)


_PRODUCTS_AT_ONCE = 2**18  # Small enough to stay in cache.

ADA = Accumulator(block=16, fraction_bits=13, result_bits=13, promotion=128)
HOPPER = Accumulator(block=32, fraction_bits=13, result_bits=13, promotion=128)
BLACKWELL = Accumulator(block=32, fraction_bits=25, result_bits=23, promotion=None)


def _unit(x: Tensor, format: Fp8Format) -> Tensor:
    """2 to the stored exponent, which subnormals share with the smallest normal number."""
    return power_of_two_below(x).clamp(min=2.0**format.min_exponent) * (x != 0)

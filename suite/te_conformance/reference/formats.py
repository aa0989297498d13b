"""Floating-point formats from their definitions, without PyTorch's own conversions."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from te_conformance.spec import Format


@dataclass(frozen=True)
class Fp8Format:
    mantissa_bits: int
    min_exponent: int
    """The exponent of the smallest normal number."""
    max: float
    has_infinity: bool

    def round(self, x: Tensor) -> Tensor:
        """To nearest, ties to even. Overflow and Inf saturate; NaN stays NaN."""
        x = x.double().clamp(-self.max, self.max)
        spacing = self.spacing(x)
        return x.div_(spacing).round_().mul_(spacing)

    def spacing(self, x: Tensor) -> Tensor:
        """The distance between the two values on either side of `x`."""
        return power_of_two_below(x).clamp_(min=2.0**self.min_exponent).div_(2**self.mantissa_bits)

    def decode(self, codes: Tensor) -> Tensor:
        table = torch.tensor([self._value_of(code) for code in range(256)], dtype=torch.float64)
        return table[codes.cpu().long()]

    def values(self) -> Tensor:
        """Every finite value from zero up."""
        values = self.decode(torch.arange(128))
        return values[values.isfinite()]

    def _value_of(self, code: int) -> float:
        exponent, mantissa = divmod(code % 128, 2**self.mantissa_bits)
        significand = mantissa / 2**self.mantissa_bits + (exponent > 0)
        value = significand * 2.0 ** (max(exponent, 1) - 1 + self.min_exponent)
        if value > self.max:
            value = math.inf if self.has_infinity and mantissa == 0 else math.nan
        return -value if code >= 128 else value


E4M3 = Fp8Format(mantissa_bits=3, min_exponent=-6, max=448.0, has_infinity=False)
E5M2 = Fp8Format(mantissa_bits=2, min_exponent=-14, max=57344.0, has_infinity=True)
E2M1 = Fp8Format(mantissa_bits=1, min_exponent=0, max=6.0, has_infinity=False)
"""FP4. It rounds like the others, but has no 8-bit codes."""
FORMATS: dict[Format, Fp8Format] = {"E4M3": E4M3, "E5M2": E5M2}


def power_of_two_below(x: Tensor) -> Tensor:
    """2 ** floor(log2 |x|) of a float64 tensor, and 0 for 0."""
    return (x.view(torch.int64) & 0x7FF << 52).view(torch.float64)


def truncate(x: Tensor, mantissa_bits: int) -> Tensor:
    """Drops the lower mantissa bits of a float64 tensor, which rounds toward zero."""
    return (x.view(torch.int64) & -(1 << 52 - mantissa_bits)).view(torch.float64)

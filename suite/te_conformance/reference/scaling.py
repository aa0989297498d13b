"""Per-tensor scaling as TE defines it. Scales are FP32 numbers, held in Python floats."""

import math
from collections import deque

import torch
from torch import Tensor

from te_conformance.reference.formats import Fp8Format

FP32_MAX = (2 - 2**-23) * 2.0**127


def fp32(value: float) -> float:
    """Rounding a float64 quotient of FP32 numbers gives their IEEE FP32 quotient."""
    return torch.tensor(value, dtype=torch.float32).item()


def amax(x: Tensor) -> float:
    return max(x.amax().item(), -x.amin().item())


def scale_for(amax: float, format: Fp8Format, margin: int = 0, previous: float = 1.0) -> float:
    """Maps `amax` to the format's maximum / 2^margin. An amax of 0, Inf or NaN keeps `previous`."""
    if amax == 0 or not math.isfinite(amax):
        return previous
    return fp32(min(math.ldexp(format.max, -margin) / amax, FP32_MAX))


def cast(x: Tensor, format: Fp8Format, scale: float) -> Tensor:
    """The FP8 values of `x * scale`, where the product is an FP32 number."""
    return format.round((x.double() * scale).float())


def quantize(x: Tensor, format: Fp8Format, scale: float) -> Tensor:
    """Quantizes and dequantizes `x`, giving the values that a GEMM multiplies."""
    return cast(x, format, scale) * fp32(1 / scale)


class DelayedScale:
    """One operand under delayed scaling: each step is cast with a scale from earlier steps."""

    def __init__(self, format: Fp8Format, margin: int, length: int, algo: str) -> None:
        self.format, self.margin, self.algo = format, margin, algo
        self.scale = 1.0
        self.amaxes = deque([0.0] * length, maxlen=length)

    def observe(self, amax: float, keep_zero: bool = False) -> None:
        """Ends a step. TE's fused update skips a zero amax; its Python update records it."""
        if amax == 0 and not keep_zero:
            return
        self.amaxes.append(amax)
        chosen = max(self.amaxes) if self.algo == "max" else amax
        self.scale = scale_for(chosen, self.format, self.margin, self.scale)

    @property
    def history(self) -> list[float]:
        """As TE stores it: the oldest entry has been cleared for the coming step."""
        return [0.0, *list(self.amaxes)[1:]]

"""What a cast to FP8 does to a tensor. Tensors are sampled one by one, and read all at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import torch
from torch import Tensor

from te_conformance.reference.formats import FORMATS, Fp8Format
from te_conformance.reference.scaling import FP32_MAX
from te_conformance.spec import Format

SAMPLED = 4096  # A share is then known to 0.8 points, as a standard error.
BULK = 0.95


@dataclass(frozen=True)
class Reading:
    """One operand at one step, under its delayed scale if it has one, else under a fresh one."""

    step: int
    format: Format
    amax: float
    scale: float | None
    """The delayed scale that the cast used."""
    saturated: float
    flushed: float
    """The share of the non-zero values that become zero."""
    error: float
    """The norm of what the cast changes, over the tensor's."""
    bulk_error: float
    """The same without the largest values, which would hide the loss of all the others."""
    fresh_bulk_error: float
    """What that would be with a scale from this step's amax."""

    @property
    def reach(self) -> float:
        """The scaled amax over the format's maximum: above 1 it is clipped."""
        return 1.0 if self.scale is None else self.amax * self.scale / FORMATS[self.format].max


def sample(x: Tensor, scale: Tensor | None) -> Tensor:
    """The amax of all of `x`, the scale or -1, and some of its values. It waits for nothing."""
    low, high = x.aminmax()
    amax = torch.maximum(-low, high).float().reshape(1)
    scale = torch.full_like(amax, -1) if scale is None else scale.reshape(1)
    return torch.cat([amax, scale, x.take(_places(x.numel(), x.device)).float()])


def larger(a: Tensor, b: Tensor) -> Tensor:
    """The sample with the larger amax, which NaN is."""
    return torch.where((a[0] >= b[0]) | a[0].isnan(), a, b)


def read(samples: Sequence[Tensor], formats: Sequence[Format], step: int) -> list[Reading]:
    """Waits for the device once."""
    if not samples:
        return []
    device = samples[0].device
    groups = {name: [i for i, f in enumerate(formats) if f == name] for name in FORMATS}
    tables = [
        _statistics(torch.stack([samples[i].to(device) for i in group]), FORMATS[name])
        for name, group in groups.items()
        if group
    ]
    order = [i for group in groups.values() for i in group]
    rows = sorted(zip(order, torch.cat(tables).tolist(), strict=True))
    return [
        Reading(step, formats[i], amax, None if scale < 0 else scale, *rest)
        for i, (amax, scale, *rest) in rows
    ]


def _statistics(samples: Tensor, format: Fp8Format) -> Tensor:
    amax, delayed, x = samples.double().split([1, 1, SAMPLED], dim=1)
    x = x.abs()
    fresh = torch.where((amax > 0) & amax.isfinite(), format.max / amax, 1).clamp(max=FP32_MAX)
    scale = torch.where(delayed < 0, fresh, delayed)
    cast, fresh_cast = ((format.round(x * s) / s).nan_to_num() for s in (scale, fresh))
    bulk = x <= x.topk(math.ceil(SAMPLED * (1 - BULK))).values[:, -1:]

    def error(cast: Tensor, among: Tensor | int) -> Tensor:
        return (((cast - x) * among).norm(dim=1) / (x * among).norm(dim=1)).nan_to_num()

    saturated = ((x * scale).float() > format.max).sum(1) / SAMPLED
    flushed = ((x > 0) & (cast == 0)).sum(1) / (x > 0).sum(1).clamp(min=1)
    errors = error(cast, 1), error(cast, bulk), error(fresh_cast, bulk)
    return torch.stack([amax[:, 0], delayed[:, 0], saturated, flushed, *errors], dim=1)


@lru_cache(maxsize=64)
def _places(count: int, device: torch.device) -> Tensor:
    return (_fractions(device) * count).long()


@cache
def _fractions(device: torch.device) -> Tensor:
    """Random, because a stride would keep hitting the same few columns."""
    generator = torch.Generator().manual_seed(0)
    drawn = torch.rand(SAMPLED, generator=generator, dtype=torch.float64, device="cpu")
    return drawn.sort().values.to(device)

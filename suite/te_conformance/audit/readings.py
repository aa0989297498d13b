"""Statistics of FP8 quantization error. Samples stay on the device until one batched read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from te_conformance.reference.formats import FORMATS, Fp8Format
from te_conformance.reference.scaling import FP32_MAX
from te_conformance.spec import Format

SAMPLED = 4096  # Gives fractions with a standard error of at most 0.8 percentage points.
BULK = 0.95


@dataclass(frozen=True)
class Reading:
    """One operand at one step, cast as its recipe casts it."""

    step: int
    format: Format
    amax: float
    scale: float | None
    """The delayed scale that the cast used."""
    saturated: float
    flushed: float
    """The share of the non-zero values that become zero."""
    error: float
    """The relative L2 error of the cast."""
    bulk_error: float
    """`error` without the largest values, which would dominate the norm."""
    fresh_bulk_error: float
    """`bulk_error` with a scale computed from this step's amax, or its block's."""

    @property
    def reach(self) -> float:
        """The scaled amax over the format's maximum: above 1 it is clipped."""
        return 1.0 if self.scale is None else self.amax * self.scale / FORMATS[self.format].max


def sample(x: Tensor, scale: Tensor | None, block: tuple[int, int] | None = None) -> Tensor:
    """Packs the amax, the scale (or -1), sampled values and their blocks' amaxes, with no sync."""
    low, high = x.aminmax()
    amax, places = torch.maximum(-low, high).float().reshape(1), _places(x.numel(), x.device)
    scale = torch.full_like(amax, -1) if scale is None else scale.reshape(1)
    parts = [amax, scale, x.take(places).float()]
    if block:
        width = x.shape[-1]
        amaxes = F.max_pool2d(x.abs().reshape(1, -1, width), block, ceil_mode=True)
        parts.append(amaxes[0, places // width // block[0], places % width // block[1]].float())
    return torch.cat(parts)


def larger(a: Tensor, b: Tensor) -> Tensor:
    """The sample with the larger amax. NaN counts as the largest."""
    if a.shape != b.shape:  # The recipe changed within a step.
        return b
    return torch.where((a[0] >= b[0]) | a[0].isnan(), a, b)


def read(samples: Sequence[Tensor], formats: Sequence[Format], step: int) -> list[Reading]:
    """Computes all readings with a single device sync."""
    if not samples:
        return []
    device = samples[0].device
    groups: dict[tuple[Format, int], list[int]] = {}
    for i, (format, packed) in enumerate(zip(formats, samples, strict=True)):
        groups.setdefault((format, len(packed)), []).append(i)
    tables = [
        _statistics(torch.stack([samples[i].to(device) for i in group]), FORMATS[format])
        for (format, _), group in groups.items()
    ]
    order = [i for group in groups.values() for i in group]
    rows = sorted(zip(order, torch.cat(tables).tolist(), strict=True))
    return [
        Reading(step, formats[i], amax, None if scale < 0 else scale, *rest)
        for i, (amax, scale, *rest) in rows
    ]


def _statistics(samples: Tensor, format: Fp8Format) -> Tensor:
    amax, delayed, x, of_blocks = samples.double().tensor_split([1, 2, 2 + SAMPLED], dim=1)
    x, top = x.abs(), of_blocks if of_blocks.numel() else amax
    fresh = torch.where((top > 0) & top.isfinite(), format.max / top, 1).clamp(max=FP32_MAX)
    if of_blocks.numel():  # A block's scale is a power of two.
        fresh = fresh.log2().floor().exp2()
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

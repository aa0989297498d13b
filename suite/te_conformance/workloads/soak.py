"""A stress test: sustained FP8 GEMMs, checked bit for bit against known results."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice, product
from statistics import median

import torch
from torch import Tensor

from te_conformance.spec import Format
from te_conformance.targets.base import Gemms

# On a GPU, 1024 tiles fill every SM, and a long K keeps verification relatively cheap.
SHAPES = {"cuda": (4096, 32768), "cpu": (256, 2048)}
CALLS_PER_ROUND = 8
NEW_OPERANDS_EVERY_SECONDS = 10

# Significands are integers that use every mantissa bit, and a row shares its exponent. The sum of
# 128 products of random sign then fits the accumulator's 14 bits, and the sum over K fits FP32's
# 24, so the result is exact in any summation order.
_SIGNIFICANDS: dict[Format, tuple[int, int]] = {"E4M3": (8, 16), "E5M2": (4, 8)}
_EXPONENTS: dict[Format, tuple[int, int]] = {"E4M3": (-9, 5), "E5M2": (-16, 13)}


@dataclass(frozen=True)
class Corruption:
    seconds: float
    call: int
    formats: str
    elements: int
    row: int
    column: int
    got: int
    wanted: int

    def __str__(self) -> str:
        bits = [str(bit) for bit in range(32) if (self.got ^ self.wanted) >> bit & 1]
        return (
            f"after {self.seconds:.1f} s, call {self.call} ({self.formats}), row {self.row}, "
            f"column {self.column}: {self.got:#010x} should be {self.wanted:#010x}, "
            f"bit {', '.join(bits)}"
        )


@dataclass
class Soak:
    flops_per_round: float
    computing: list[float] = field(default_factory=list)
    verifying: list[float] = field(default_factory=list)
    corruption: Corruption | None = None

    @property
    def calls(self) -> int:
        return len(self.computing) * CALLS_PER_ROUND

    @property
    def share_of_bare_rate(self) -> float:
        return sum(self.computing) / (sum(self.computing) + sum(self.verifying))

    def early_and_late(self) -> tuple[float, float]:
        """TFLOP/s in the first and the last fifth."""
        fifth = max(1, len(self.computing) // 5)
        early, late = median(self.computing[:fifth]), median(self.computing[-fifth:])
        return self.flops_per_round / early / 1e12, self.flops_per_round / late / 1e12


@dataclass(frozen=True)
class KnownProduct:
    formats: str
    gemm: Callable[[], Tensor]
    answer: Tensor


def soak(target: Gemms, seconds: float, seed: int, progress: Callable[[str], None]) -> Soak:
    side, depth = SHAPES[target.device.type]
    result = Soak(flops_per_round=2.0 * side * side * depth * CALLS_PER_ROUND)
    generator = torch.Generator(target.device).manual_seed(seed)
    started = None
    while started is None or time.monotonic() - started < seconds:
        pool = list(_known_products(target, side, depth, generator))
        started = started or time.monotonic()
        until = min(started + seconds, time.monotonic() + NEW_OPERANDS_EVERY_SECONDS)
        while not result.computing or time.monotonic() < until:
            _round(list(islice(cycle(pool), CALLS_PER_ROUND)), result, started, target.device)
            if result.corruption:
                return result
            progress(f"{time.monotonic() - started:.0f} of {seconds:.0f} s, {result.calls} GEMMs")
        del pool
    return result


def _round(calls: list[KnownProduct], result: Soak, started: float, device: torch.device) -> None:
    begin = _now(device)
    outputs = [known.gemm() for known in calls]
    computed = _now(device)
    # Compare raw bits, two elements per int64, so that a flipped sign of zero is caught too.
    pairs = list(zip(outputs, calls, strict=True))
    wrong = [
        (out.view(torch.int64) != known.answer.view(torch.int64)).any() for out, known in pairs
    ]
    flags = torch.stack(wrong).tolist()
    if any(flags):
        index = flags.index(True)
        result.corruption = _describe(*pairs[index], begin - started, result.calls + index + 1)
    result.computing.append(computed - begin)
    result.verifying.append(time.monotonic() - computed)


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.monotonic()


def _describe(output: Tensor, known: KnownProduct, seconds: float, call: int) -> Corruption:
    got, wanted = output.view(torch.int32), known.answer.view(torch.int32)
    places = (got != wanted).nonzero()
    row, column = places[0].tolist()
    bits = (int(t[row, column]) & 0xFFFFFFFF for t in (got, wanted))
    return Corruption(seconds, call, known.formats, len(places), row, column, *bits)


def _known_products(
    target: Gemms, side: int, depth: int, generator: torch.Generator
) -> Iterator[KnownProduct]:
    def draw(format: Format) -> Tensor:
        def integers(bounds: tuple[int, int], *shape: int) -> Tensor:
            return torch.empty(shape, device=target.device).random_(*bounds, generator=generator)

        signs = integers((0, 2), side, depth).mul_(2).sub_(1)
        scales = (integers(_EXPONENTS[format], side, 1).int() + 127 << 23).view(torch.float32)
        return integers(_SIGNIFICANDS[format], side, depth).mul_(signs).mul_(scales)

    for format, _ in product(_SIGNIFICANDS, range(2)):
        a, b = draw(format), draw("E4M3")
        # FP32 and TF32 represent these operands exactly, and avoid the FP8 datapath.
        yield KnownProduct(f"{format} x E4M3", target.gemm(a, b, (format, "E4M3")), a @ b.T + 0.0)

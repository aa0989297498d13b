"""A stress test: sustained GEMMs, checked bit for bit against known results."""

import math
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path

import torch
from torch import Tensor

from te_conformance.store import files
from te_conformance.targets.base import Gemms
from te_conformance.workloads.hardware.known_products import SHAPES, KnownProduct, Mode

CALLS_PER_ROUND = 8
FEWEST_ROUNDS = 2  # The first loads the kernel, and reuses no buffer.
RERUNS = 32
NEW_OPERANDS_EVERY_SECONDS = 10


@dataclass(frozen=True)
class Corruption:
    seconds: float
    call: int
    product: KnownProduct
    output: Tensor
    wrong_reruns: int

    @property
    def places(self) -> Tensor:
        return (_bits(self.output) != _bits(self.product.answer)).nonzero()

    def __str__(self) -> str:
        (row, column), width = self.places[0].tolist(), 8 * self.output.element_size()
        got, wanted = (
            int(_bits(t)[row, column]) % 2**width for t in (self.output, self.product.answer)
        )
        where = f"after {self.seconds:.1f} s, call {self.call} ({self.product.name})"
        where += f", row {row}, column {column}"
        if self.output[row, column].isnan():
            return f"{where}: {int(self.output.isnan().sum())} element(s) are NaN or unwritten"
        bits = ", ".join(str(bit) for bit in range(width) if (got ^ wanted) >> bit & 1)
        return f"{where}: 0x{got:0{width // 4}x} should be 0x{wanted:0{width // 4}x}, bit {bits}"

    def save(self, path: Path) -> None:
        a, b = (x.half().cpu() for x in self.product.operands())  # FP16 holds them exactly.
        results = {"got": self.output.cpu(), "wanted": self.product.answer.cpu()}
        with files.replacing(path) as file:
            torch.save({"version": 1, "mode": self.product.name, "a": a, "b": b, **results}, file)


@dataclass
class Soak:
    flops_per_round: float
    computing: dict[str, list[float]] = field(default_factory=dict)
    """The seconds of each round, by mode."""
    verifying: float = 0
    fingerprints: list[str] = field(default_factory=list)
    """Of the first results that the exact answers do not settle, or of the wrong one."""
    corruption: Corruption | None = None

    @property
    def calls(self) -> int:
        return sum(map(len, self.computing.values())) * CALLS_PER_ROUND

    @property
    def share_of_bare_rate(self) -> float:
        computing = sum(map(sum, self.computing.values()))
        return computing / (computing + self.verifying)

    def early_and_late(self, mode: str) -> tuple[float, float]:
        """TFLOP/s in the first and last third. The lower quartile, as a busy host adds time."""
        rounds = self.computing[mode]
        third = max(1, len(rounds) // 3)
        early, late = (sorted(part)[third // 4] for part in (rounds[:third], rounds[-third:]))
        return self.flops_per_round / early / 1e12, self.flops_per_round / late / 1e12


def soak(
    target: Gemms, modes: Sequence[Mode], seconds: float, seed: int, progress: Callable[[str], None]
) -> Soak:
    """The operands do not depend on the card's speed, so that every card gets the same."""
    side, depth = SHAPES[target.device.type]
    result = Soak(flops_per_round=2.0 * side * side * depth * CALLS_PER_ROUND)
    turns = [*modes] * math.ceil(seconds / NEW_OPERANDS_EVERY_SECONDS / len(modes))
    started, each = time.monotonic(), seconds / len(turns)
    for turn, mode in enumerate(turns):
        seeds = [zlib.crc32(f"{seed} {turn} {index}".encode()) for index in range(len(mode.pairs))]
        pool = [KnownProduct(target, mode, *numbered) for numbered in enumerate(seeds)]
        # A long soak makes up for the time that drawing took. A short one still gets to run.
        until = max(started + (turn + 1) * each, time.monotonic() + each / 2)
        rounds = 0
        while rounds < FEWEST_ROUNDS or time.monotonic() < until:
            _round(pool, result, started, first=not rounds)
            if result.corruption:
                result.fingerprints = [_fingerprint(result.corruption.output)]
                return result
            progress(f"{time.monotonic() - started:.0f} of {seconds:.0f} s, {result.calls} GEMMs")
            rounds += 1
        if turn < len(modes):
            result.fingerprints += ["exact" if p.is_exact else _fingerprint(p.answer) for p in pool]
        del pool
    return result


def _round(pool: list[KnownProduct], result: Soak, started: float, first: bool) -> None:
    calls, device = list(islice(cycle(pool), CALLS_PER_ROUND)), pool[0].target.device
    begin = clock(device)
    outputs = [product() for product in calls]
    computed = clock(device)
    if first:
        for product, output in zip(pool, outputs, strict=False):
            product.allow_other_rounding(output)
    flags = torch.stack([*map(_differs, outputs, calls)]).tolist()
    wrong = flags.index(True) if any(flags) else None
    kept = None if wrong is None else outputs[wrong].clone()
    for output in outputs:
        _poison(output)
    if wrong is not None and kept is not None:
        seconds, call = time.monotonic() - started, result.calls + wrong + 1
        del outputs, output
        reruns = sum(_goes_wrong(calls[wrong]) for _ in range(RERUNS))
        result.corruption = Corruption(seconds, call, calls[wrong], kept, reruns)
    result.computing.setdefault(pool[0].mode.name, []).append(computed - begin)
    result.verifying += clock(device) - computed


def _goes_wrong(product: KnownProduct) -> bool:
    output = product()
    wrong = bool(_differs(output, product))
    _poison(output)
    return wrong


def _differs(output: Tensor, product: KnownProduct) -> Tensor:
    """Compares raw bits, 64 at a time, so that a flipped sign of zero is caught too."""
    return (output.view(torch.int64) != product.answer.view(torch.int64)).any()


def _poison(output: Tensor) -> None:
    """The allocator hands this buffer to a later call, whose unwritten tiles would look right."""
    output.fill_(torch.nan)


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.monotonic()


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int32 if x.element_size() == 4 else torch.int16)


def _fingerprint(x: Tensor) -> str:
    return f"{zlib.crc32(_bits(x).cpu().numpy().tobytes()):08x}"

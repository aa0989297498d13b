"""Tensor core checks: accumulator precision, exact GEMMs and stability under load."""

import hashlib
from collections.abc import Callable

import pytest
import torch
from torch import Tensor

from te_conformance.checks.marks import uses
from te_conformance.judge.exactly import equal
from te_conformance.judge.gemm import Product, judge_gemm
from te_conformance.judge.measure import Expectations, Measure
from te_conformance.machine.description import Machine
from te_conformance.machine.telemetry import THROTTLING, Card, watching
from te_conformance.reference import scaling
from te_conformance.reference.formats import E4M3
from te_conformance.spec import Format
from te_conformance.store.results import Evidence
from te_conformance.targets.base import Casts, Gemms
from te_conformance.workloads import probe
from te_conformance.workloads.soak import soak

pytestmark = [
    pytest.mark.hardware,
    pytest.mark.fp8,
    pytest.mark.quantized,
    uses(Gemms),
]

SEEN_AS_PUBLISHED: set[tuple[int, int]] = set()
"""Compute capabilities on which the measured accumulator has matched the published one."""

Multiply = Callable[[Tensor, Tensor, bool, Format], Tensor]


@pytest.fixture
def multiply(target: Gemms, evidence: Evidence, expect: Expectations) -> Multiply:
    """`a @ b.T` of FP8 values in FP32, computed twice."""

    def twice(a: Tensor, b: Tensor, fast: bool, format: Format) -> Tensor:
        a, b = a.float().to(target.device), b.float().to(target.device)
        gemm = target.gemm(a, b, (format, "E4M3"), fast)
        first, second = gemm().cpu(), gemm().cpu()
        why = "a GEMM is deterministic"
        expect(
            equal("bits of a repeated GEMM", second.view(torch.int32), first.view(torch.int32), why)
        )
        evidence.fingerprints.append(hashlib.sha256(first.numpy().tobytes()).hexdigest()[:16])
        return first

    return twice


def test_the_device_adds_as_its_architecture_does(
    target: Gemms, multiply: Multiply, machine: Machine, evidence: Evidence, expect: Expectations
) -> None:
    found = probe.probe(lambda a, b, fast: multiply(a, b, fast, "E5M2"))
    capability = machine.gpu.capability if machine.gpu else (0, 0)
    published = probe.published(capability)
    judged = capability in SEEN_AS_PUBLISHED
    note = f"accumulator{'' if judged else ' (measured, not judged)'}: {found}"
    if published:
        note += "; as published" if found == published else f"; the published model: {published}"
    evidence.notes.append(note)
    if judged:
        why = "other GPUs of this architecture match the published accumulator model"
        expect(Measure("differences", found != published, why, high=0, where=evidence.notes[-1]))


@pytest.mark.parametrize("fast", [False, True], ids=["promoted", "fast"])
@pytest.mark.parametrize("k", [128, 1024, 4096, 16384])
def test_error_grows_with_k_no_faster_than_the_accumulator_allows(
    target: Gemms, multiply: Multiply, k: int, fast: bool, seed: int, expect: Expectations
) -> None:
    drawn = torch.randn(2, 128, k, generator=torch.Generator().manual_seed(seed))
    a, b = scaling.cast(drawn, E4M3, scaling.scale_for(scaling.amax(drawn), E4M3))
    expect(*judge_gemm("product", multiply(a, b, fast, "E4M3"), Product.of(a, b), fast))


@pytest.mark.parametrize("fast", [False, True], ids=["promoted", "fast"])
@pytest.mark.parametrize("format", ["E4M3", "E5M2"])
def test_small_integers_multiply_exactly(
    target: Gemms, multiply: Multiply, format: Format, fast: bool, seed: int, expect: Expectations
) -> None:
    generator = torch.Generator().manual_seed(seed)
    a, b = (torch.randint(-2, 3, (n, 4112), generator=generator).double() for n in (272, 144))
    why = "every partial sum is a whole number far under 2^14, which no accumulator rounds"
    expect(equal("product", multiply(a, b, fast, format), a @ b.T, why))


def test_soak(
    target: Gemms,
    machine: Machine,
    soak_seconds: float,
    seed: int,
    progress: Callable[[str], None],
    evidence: Evidence,
    expect: Expectations,
) -> None:
    card = Card(machine.gpu.uuid) if machine.gpu else None
    errors_before = card.uncorrected_errors() if card else None
    with watching(card, interval=0.25) as telemetry:
        result = soak(target, soak_seconds, seed, progress)

    early, late = result.early_and_late()
    evidence.rates["soak TFLOP/s"] = late
    heat = telemetry.known("temperature_c")
    evidence.notes.append(
        f"soak: {result.calls} GEMMs, {early:.3g} TFLOP/s at the start and {late:.3g} at the end, "
        f"{result.share_of_bare_rate:.0%} of the time in GEMMs, temperature "
        + (f"{heat[0]} to {max(heat)} C" if heat else "unknown")
    )
    wrong, throttling = result.corruption, telemetry.events(THROTTLING)
    exact, healthy = (
        "these sums are exact in any order",
        "a healthy card never does this under load",
    )
    measures = [
        Measure(
            "wrong elements", wrong.elements if wrong else 0, exact, high=0, where=str(wrong or "")
        ),
        Measure(
            "causes of throttling", len(throttling), healthy, high=0, where=", ".join(throttling)
        ),
    ]
    if card and errors_before is not None and (errors := card.uncorrected_errors()) is not None:
        measures.append(
            Measure("new uncorrectable ECC errors", errors - errors_before, healthy, high=0)
        )
    expect(*measures)


@pytest.mark.full
@uses(Casts)
@pytest.mark.parametrize(
    "side",
    [
        pytest.param(46592, marks=pytest.mark.only_on("cuda", gib=(38, 1e9))),  # 2.17e9 elements.
        pytest.param(512, marks=pytest.mark.only_on("cpu")),
    ],
)
def test_a_huge_cast_reaches_its_last_element(
    target: Casts, side: int, seed: int, expect: Expectations
) -> None:
    ends = torch.randn(2, 16, side, generator=torch.Generator().manual_seed(seed)).bfloat16()
    ends[1, -1, -1] = 9
    x = torch.ones(side, side, dtype=ends.dtype, device=target.device)
    x[:16], x[-16:] = ends.to(target.device)
    cast = target.cast(x, "E4M3", torch.full((), 3.0, device=target.device))
    assert cast.amax is not None
    why = "an offset kept in 32 bits wraps past 2^31 elements"
    expect(equal("amax", cast.amax, torch.tensor(9), why))
    for copy in cast.copies:
        got = E4M3.decode(torch.stack([copy[:16], copy[-16:]]))
        expect(equal("first and last rows", got, scaling.cast(ends, E4M3, 3.0), why))

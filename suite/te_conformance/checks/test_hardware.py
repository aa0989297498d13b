"""Tensor core checks: accumulator precision, exact GEMMs and stability under load."""

import hashlib
from collections.abc import Callable
from contextlib import suppress

import pytest
import torch
from torch import Tensor

from te_conformance.checks.marks import uses
from te_conformance.judge.exactly import equal
from te_conformance.judge.gemm import Product, judge_gemm
from te_conformance.judge.measure import Expectations, Measure
from te_conformance.machine import defects
from te_conformance.machine.description import Machine
from te_conformance.machine.telemetry import (
    LASTING_INTERVAL_SECONDS,
    THROTTLING,
    Card,
    Telemetry,
    watching,
)
from te_conformance.nodes import findings
from te_conformance.reference import scaling
from te_conformance.reference.formats import E4M3
from te_conformance.spec import (
    BF16,
    CURRENT,
    FP16,
    FP32,
    IN_BLOCKS,
    Format,
    Precision,
)
from te_conformance.store.results import Evidence, UnderLoad
from te_conformance.targets.base import Casts, Gemms
from te_conformance.workloads.hardware import known_products, memory_sweep, probe, replica
from te_conformance.workloads.hardware.known_products import FP8, Mode
from te_conformance.workloads.hardware.soak import RERUNS, Corruption, Soak, soak

pytestmark = [pytest.mark.hardware, uses(Gemms)]

OPERANDS_FILE = "operands.pt"
# Every GPU runs one of these. They get a line in the verdict, and the slower queries of NVML.
MAIN_MODES = (FP8.name, "BF16")

SEEN_AS_PUBLISHED: set[tuple[int, int]] = set()
"""Compute capabilities on which the measured accumulator has matched the published one."""

Multiply = Callable[[Tensor, Tensor, bool, Format], Tensor]
Soaked = Callable[[list[Mode]], list[Measure]]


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


@pytest.mark.fp8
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


@pytest.mark.fp8
@pytest.mark.parametrize("fast", [False, True], ids=["promoted", "fast"])
@pytest.mark.parametrize("k", [128, 1024, 4096, 16384])
def test_error_grows_with_k_no_faster_than_the_accumulator_allows(
    target: Gemms, multiply: Multiply, k: int, fast: bool, seed: int, expect: Expectations
) -> None:
    drawn = torch.randn(2, 128, k, generator=torch.Generator().manual_seed(seed))
    a, b = scaling.cast(drawn, E4M3, scaling.scale_for(scaling.amax(drawn), E4M3))
    expect(*judge_gemm("product", multiply(a, b, fast, "E4M3"), Product.of(a, b), fast))


@pytest.mark.fp8
@pytest.mark.parametrize("fast", [False, True], ids=["promoted", "fast"])
@pytest.mark.parametrize("format", ["E4M3", "E5M2"])
def test_small_integers_multiply_exactly(
    target: Gemms, multiply: Multiply, format: Format, fast: bool, seed: int, expect: Expectations
) -> None:
    generator = torch.Generator().manual_seed(seed)
    a, b = (torch.randint(-2, 3, (n, 4112), generator=generator).double() for n in (272, 144))
    why = "every partial sum is a whole number far under 2^14, which no accumulator rounds"
    expect(equal("product", multiply(a, b, fast, format), a @ b.T, why))


@pytest.fixture
def soaked(
    target: Gemms,
    machine: Machine,
    soak_seconds: float,
    seed: int,
    progress: Callable[[str], None],
    evidence: Evidence,
    pytestconfig: pytest.Config,
) -> Soaked:
    def run(modes: list[Mode]) -> list[Measure]:
        card = Card(machine.gpu.uuid) if machine.gpu else None
        errors_before = card.uncorrected_errors() if card else None
        with watching(card, LASTING_INTERVAL_SECONDS) as telemetry:
            result = soak(target, modes, soak_seconds, seed, progress)
        _record(result, telemetry, machine, evidence)
        measures = _judge_results(result.corruption)
        if result.corruption and pytestconfig.option.report:
            with suppress(OSError, RuntimeError):  # A full disk must not hide the finding.
                result.corruption.save(pytestconfig.option.report / OPERANDS_FILE)
        if card:
            measures += judge_card(card, telemetry, errors_before, evidence)
            measures += _known_defects(card) if modes[0].name in MAIN_MODES else []
        return measures

    return run


def _record(result: Soak, telemetry: Telemetry, machine: Machine, evidence: Evidence) -> None:
    evidence.fingerprints.extend(result.fingerprints)
    rates = {mode: result.early_and_late(mode) for mode in result.computing}
    if not (machine.simulated or result.corruption or max(telemetry.known("processes") or [1]) > 1):
        for mode, (_, late) in rates.items():
            evidence.rates["soak TFLOP/s" + f" in {mode}" * (mode != FP8.name)] = late
    main, heat = next(iter(rates)), telemetry.known("temperature_c")
    if main in MAIN_MODES:
        evidence.notes.append(
            f"soak in {main}: {result.calls} GEMMs, {rates[main][0]:.3g} TFLOP/s at the start and "
            f"{rates[main][1]:.3g} at the end, {result.share_of_bare_rate:.0%} of the time in "
            f"GEMMs, temperature {f'{heat[0]} to {max(heat)} C' if heat else 'unknown'}"
        )


def _judge_results(wrong: Corruption | None) -> list[Measure]:
    why = "these sums are exact in any order"
    if not wrong:
        return [Measure("wrong elements", 0, why, high=0)]
    return [
        Measure("wrong elements", len(wrong.places), why, high=0, where=str(wrong)),
        Measure(findings.WRONG_RERUNS, wrong.wrong_reruns, why, high=0, where=f"of {RERUNS}"),
    ]


def judge_card(
    card: Card, telemetry: Telemetry, errors_before: int | None, evidence: Evidence
) -> list[Measure]:
    evidence.under_load.append(
        UnderLoad(
            power_limit_w=telemetry.power_limit_w,
            clocks_locked=telemetry.clocks_locked,
            pcie_lanes=max(telemetry.known("pcie_lanes"), default=None),
            max_pcie_lanes=card.query("MaxPcieLinkWidth"),
        )
    )
    why = "a healthy card never does this under load"
    causes = telemetry.lasting(THROTTLING, card.max_sm_clock_mhz())
    measures = [Measure(findings.THROTTLING, len(causes), why, high=0, where=", ".join(causes))]
    if errors_before is not None and (errors := card.uncorrected_errors()) is not None:
        measures.append(Measure(findings.NEW_ECC_ERRORS, errors - errors_before, why, high=0))
    return measures


def _known_defects(card: Card) -> list[Measure]:
    [known], why = defects.of([card]), "the card itself reports this"
    return [Measure(code, 1, why, high=0, where=what) for code, what in known.items()]


@pytest.mark.fp8
def test_soak(target: Gemms, soaked: Soaked, expect: Expectations) -> None:
    expect(*soaked(known_products.IN_FP8))


@pytest.mark.native
@pytest.mark.parametrize("precision", IN_BLOCKS)
def test_soak_in_blocks(
    target: Gemms, precision: Precision, soaked: Soaked, expect: Expectations
) -> None:
    expect(*soaked([known_products.mode_of(precision)]))


@pytest.mark.fp8
@pytest.mark.bf16  # An older GPU has no TF32 either, and FP16 alone must not make `-m fp8` green.
@pytest.mark.parametrize("precision", [BF16, FP16, FP32])
def test_soak_unquantized(
    target: Gemms, precision: Precision, soaked: Soaked, expect: Expectations
) -> None:
    expect(*soaked([known_products.mode_of(precision)]))


@pytest.mark.full
def test_free_memory_holds_every_pattern(
    target: Gemms, machine: Machine, evidence: Evidence, expect: Expectations
) -> None:
    if machine.gpu and (Card(machine.gpu.uuid).read().processes or 1) > 1:
        pytest.skip("another process may need this GPU's free memory")
    try:
        swept = memory_sweep.sweep(target.device)
    except torch.OutOfMemoryError:
        pytest.skip("another process took memory during the sweep")
    evidence.notes.append(f"memory sweep: {swept.bytes / 2**30:.3g} GiB")
    why = "memory gives back what was written"
    expect(Measure(findings.WRONG_WORDS, swept.wrong_words, why, high=0, where=swept.where))


@pytest.mark.fp8
@pytest.mark.full
@pytest.mark.parametrize(
    ("side", "repeats"),
    [
        pytest.param(2048, 100, marks=pytest.mark.only_on("cuda")),
        pytest.param(128, 3, marks=pytest.mark.only_on("cpu")),
    ],
)
@pytest.mark.parametrize("precision", [BF16, CURRENT])
def test_training_steps_give_the_bits_that_other_cards_vote_on(
    target: Gemms,
    precision: Precision,
    side: int,
    repeats: int,
    seed: int,
    evidence: Evidence,
    expect: Expectations,
) -> None:
    losses, first = replica.train(target, precision, side, repeats, seed)
    target.reset()
    _, second = replica.train(target, precision, side, repeats, seed)
    evidence.fingerprints.append(hashlib.sha256(first.numpy().tobytes()).hexdigest()[:16])
    expect(
        Measure(
            "losses that are not finite",
            (~losses.isfinite()).sum().item(),
            "all NaNs agree",
            high=0,
        ),
        equal("checksums by step and tensor", second, first, "these kernels are deterministic"),
    )


@pytest.mark.fp8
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

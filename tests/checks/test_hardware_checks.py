"""The probe and the soak."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from faults import in_cards
from support import run_pytest
from te_conformance.reference.accumulator import ADA, BLACKWELL, HOPPER, Accumulator
from te_conformance.reference.formats import E4M3, E5M2, FORMATS
from te_conformance.spec import BF16, FP16, FP32, IN_BLOCKS
from te_conformance.targets.scaled_mm import TorchTarget
from te_conformance.workloads.hardware import soak
from te_conformance.workloads.hardware.known_products import IN_FP8, SHAPES, KnownProduct, mode_of
from te_conformance.workloads.hardware.probe import Adder, probe

OTHERS = [Accumulator(8, 10, 10, 64), Accumulator(64, 17, 17, 256), replace(HOPPER, promotion=None)]


def on_model(model):
    def gemm(a, b, fast):
        assert torch.equal(E5M2.round(a), a)
        assert torch.equal(E4M3.round(b), b)
        return model.gemm(a, b, fast, (E5M2, E4M3))

    return gemm


@pytest.mark.parametrize("model", [ADA, HOPPER, BLACKWELL, *OTHERS], ids=str)
def test_the_probe_finds_a_models_parameters(model):
    assert probe(on_model(model)) == Adder.of(model)


def test_the_probe_tells_the_architectures_and_this_cpu_apart():
    target = TorchTarget(torch.device("cpu"))
    cpu = probe(lambda a, b, fast: target.gemm(a, b, ("E5M2", "E4M3"), fast)())
    assert len({cpu, *map(Adder.of, (ADA, HOPPER, BLACKWELL))}) == 4


A_CONFIRMED_HOPPER = """
from te_conformance.reference.accumulator import HOPPER
from te_conformance.workloads.hardware import probe
probe.published = lambda capability: probe.Adder.of(HOPPER)

def pytest_runtest_setup(item):
    item.module.SEEN_AS_PUBLISHED = {(0, 0)}
"""


def test_adding_unlike_a_confirmed_architecture_fails(tmp_path):
    run = run_pytest(tmp_path, "-k", "test_the_device_adds", plugin=A_CONFIRMED_HOPPER)
    assert (run.status, "differences: got 1" in run.output) == (1, True)


CPU = torch.device("cpu")
UNQUANTIZED = [mode_of(precision) for precision in (BF16, FP16, FP32)]


def products(target, mode):
    return [KnownProduct(target, mode, index, seed=index) for index in range(len(mode.pairs))]


@pytest.fixture
def shape(monkeypatch):
    return lambda side, depth=SHAPES["cuda"][1]: monkeypatch.setitem(SHAPES, "cpu", (side, depth))


@pytest.mark.parametrize("mode", IN_FP8, ids=lambda mode: mode.name)
@pytest.mark.parametrize("model", [ADA, HOPPER], ids=["ada", "hopper"])
def test_the_soaks_answers_are_exact_on_tensor_cores(shape, model, mode):
    mantissas = set()

    class Modelled(TorchTarget):
        def gemm(self, a, b, formats, fast=False):
            assert torch.equal(FORMATS[formats[0]].round(a.float()), a.float())
            mantissas.update((formats[0], m) for m in a.abs().frexp().mantissa.unique().tolist())
            return lambda: model.gemm(a, b, fast, tuple(map(FORMATS.get, formats))).to(a.dtype)

    shape(8)
    for known in products(Modelled(CPU), mode)[:: len(mode.pairs) - 1]:
        assert torch.equal(known(), known.answer)
    assert len(mantissas) == (2 + 2 if mode.fast else 8 + 4)


@pytest.mark.parametrize(
    "mode", [*IN_FP8, *UNQUANTIZED, *map(mode_of, IN_BLOCKS)], ids=lambda m: m.name
)
def test_sums_over_a_gpus_k_stay_far_inside_the_accumulator_and_the_output(shape, mode):
    shape(16)
    for known in products(TorchTarget(CPU), mode):
        a, b = known.operands()
        assert torch.equal(a.to(mode.dtype).half().float(), a)
        whole = (
            x / x.abs().amax(1, keepdim=True) * (n.significands[1] - 1)
            for x, n in zip((a, b), known.pair, strict=True)
        )
        deviation = math.prod(x.square().mean().sqrt() for x in whole) * math.sqrt(a.shape[1])
        assert 10 * deviation < 2 ** (14 if mode.fast else 23)
        assert 10 * known.answer.float().std() < torch.finfo(mode.dtype).max
        first = known()
        known.allow_other_rounding(first)
        assert torch.equal(first, known.answer)


class SplitsK(TorchTarget):
    """As cuBLAS may: each sixteenth of the sum is rounded to the output's type."""

    gain = 1

    def gemm(self, a, b, formats, fast=False):
        parts = zip(a.float().chunk(16, 1), b.float().chunk(16, 1), strict=True)
        total = sum((x @ y.T * self.gain).to(a.dtype) for x, y in parts)
        return total.clone


@pytest.mark.parametrize(("gain", "healthy"), [(1, True), (1.01, False)])
@pytest.mark.parametrize("precision", [BF16, FP16], ids=str)
def test_split_k_is_no_corruption(shape, precision, gain, healthy):
    shape(64, 1024)
    target = type("Splits", (SplitsK,), {"gain": gain})(CPU)
    result = soak.soak(target, [mode_of(precision)], 0.01, 0, print)
    assert (result.corruption is None, "exact" in result.fingerprints) == (healthy, False)


@pytest.mark.parametrize("poisoning", [True, False])
def test_only_poison_shows_an_unwritten_tile(shape, monkeypatch, poisoning):
    shape(32, 64)
    monkeypatch.setattr(
        torch, "_scaled_mm", partial(in_cards.tile_left_unwritten, torch._scaled_mm)
    )
    if not poisoning:
        monkeypatch.setattr(soak, "_poison", lambda output: None)
    found = str(soak.soak(TorchTarget(CPU), IN_FP8[:1], 0.01, 0, print).corruption)
    assert found.endswith("256 element(s) are NaN or unwritten" if poisoning else "None")


def test_the_soak_leaves_tf32_as_it_was(shape):
    shape(16, 64)
    soak.soak(TorchTarget(CPU), [mode_of(FP32)], 0.01, 0, print)
    assert not torch.backends.cuda.matmul.allow_tf32


def test_one_flipped_bit_fails_saying_when_where_and_which(tmp_path):
    args = ("-pfaults.plugin", "-k", "test_soak[", "--soak", "60s")
    run = run_pytest(tmp_path, *args, FAULT="bit_flip_under_load")
    assert run.status == 1
    assert " s, call 40 (E5M2 x E4M3), row 200, column 77: 0x" in run.output
    assert ", bit 9" in run.output


SICK_CARD = """
import itertools, fake_nvml, machines, pytest
machines.pretend("TE absent")
fake_nvml.install(
    pytest.MonkeyPatch(),
    HandleByUUID="card",
    CurrentClocksEventReasons=0x44,
    Temperature=91,
    RemappedRows=(0, 8, 0, 1),
    TotalEccErrors=lambda *args, counts=itertools.count(5): next(counts),
)
"""


def test_throttling_and_a_new_ecc_error_fail_the_soak(tmp_path):
    run = run_pytest(tmp_path, "-k", "test_soak[", "--soak=0.2s", plugin=SICK_CARD)
    assert run.status == 1
    for evidence in ("hardware thermal slowdown", "ECC errors: got 1", "temperature 91 to 91 C"):
        assert evidence in run.output
    assert "row-remap-failed: got 1" in run.output


def test_a_duration_needs_its_unit(tmp_path):
    run = run_pytest(tmp_path, "--soak", "90")
    assert (run.status, "'90' is not like 90s, 10m or 2h" in run.output) == (4, True)

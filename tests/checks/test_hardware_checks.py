"""The probe and the soak."""

from dataclasses import replace

import pytest
import torch

from support import run_pytest
from te_conformance.reference.accumulator import ADA, BLACKWELL, HOPPER, Accumulator
from te_conformance.reference.formats import E4M3, E5M2, FORMATS
from te_conformance.targets.scaled_mm import TorchTarget
from te_conformance.workloads import soak
from te_conformance.workloads.probe import Adder, probe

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
from te_conformance.workloads import probe
probe.published = lambda capability: probe.Adder.of(HOPPER)

def pytest_runtest_setup(item):
    item.module.SEEN_AS_PUBLISHED = {(0, 0)}
"""


def test_adding_unlike_a_confirmed_architecture_fails(tmp_path):
    run = run_pytest(tmp_path, "-k", "test_the_device_adds", plugin=A_CONFIRMED_HOPPER)
    assert (run.status, "differences: got 1" in run.output) == (1, True)


@pytest.mark.parametrize("model", [ADA, HOPPER], ids=["ada", "hopper"])
def test_the_soaks_answers_are_exact_on_tensor_cores_and_use_every_mantissa(model):
    mantissas = set()

    class Modelled(TorchTarget):
        def gemm(self, a, b, formats, fast=False):
            assert torch.equal(FORMATS[formats[0]].round(a), a)
            mantissas.update((formats[0], m) for m in a.abs().frexp().mantissa.unique().tolist())
            return lambda: model.gemm(a, b, fast, tuple(map(FORMATS.get, formats)))

    generator, depth = torch.Generator().manual_seed(0), soak.SHAPES["cuda"][1]
    for known in soak._known_products(Modelled(torch.device("cpu")), 16, depth, generator):
        assert torch.equal(known.gemm(), known.answer)
    assert len(mantissas) == 8 + 4


def test_one_flipped_bit_fails_saying_when_where_and_which(tmp_path):
    args = ("-pfaults.plugin", "-k", "test_soak", "--soak", "20s")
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
    TotalEccErrors=lambda *args, counts=itertools.count(5): next(counts),
)
"""


def test_throttling_and_a_new_ecc_error_fail_the_soak(tmp_path):
    run = run_pytest(tmp_path, "-k", "test_soak", "--soak=0.2s", plugin=SICK_CARD)
    assert run.status == 1
    for evidence in ("hardware thermal slowdown", "ECC errors: got 1", "temperature 91 to 91 C"):
        assert evidence in run.output


def test_a_duration_needs_its_unit(tmp_path):
    run = run_pytest(tmp_path, "--soak", "90")
    assert (run.status, "'90' is not like 90s, 10m or 2h" in run.output) == (4, True)

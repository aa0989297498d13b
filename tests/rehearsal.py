"""Rehearses a healthy GPU, to look for false alarms: `pytest -p rehearsal --seeds=50 -m numerics`.

With `--adds-as`, every FP8 GEMM on the CPU adds as that architecture's tensor cores do.
"""

import re
import sys
from unittest import mock

import pytest
import torch

from te_conformance.reference import accumulator
from te_conformance.reference.formats import E4M3, E5M2

MODELS = {"ada": accumulator.ADA, "hopper": accumulator.HOPPER, "blackwell": accumulator.BLACKWELL}
FORMATS = {torch.float8_e4m3fn: E4M3, torch.float8_e5m2: E5M2}

_closest = []


def add_as(model, patch):
    def multiply(left, right, fast):
        return model.gemm(left, right, fast, (FORMATS[left.dtype], FORMATS[right.dtype]))

    def scaled_mm(a, b, scale_a, scale_b, bias=None, out_dtype=None, use_fast_accum=False, **_):
        result = multiply(a, b.T, use_fast_accum) * (scale_a * scale_b)
        return (result if bias is None else result + bias).to(out_dtype)

    patch.setattr(torch, "_scaled_mm", scaled_mm)
    if "te_stand_in.gemm" in sys.modules:
        patch.setattr("te_stand_in.gemm.multiply_fp8", multiply)


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=1, help="run each check with this many seeds")
    parser.addoption("--adds-as", choices=list(MODELS))


def pytest_configure(config):
    if config.option.adds_as:
        add_as(MODELS[config.option.adds_as], pytest.MonkeyPatch())


def pytest_generate_tests(metafunc):
    option = metafunc.config.option
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(option.seed, option.seed + option.seeds))


@pytest.hookimpl(wrapper=True)
def pytest_itemcollected(item):
    """Known issues and skips go by the name without the seed."""
    seed = item.callspec.params.get("seed") if hasattr(item, "callspec") else None
    with mock.patch.object(item, "name", re.sub(rf"(?<=\[){seed}-|-{seed}\b", "", item.name)):
        return (yield)


pytest_runtest_protocol = pytest_itemcollected


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    if expect := (item.funcargs or {}).get("expect"):
        _closest.extend((measure.used, item.name, measure) for measure in expect.closest.values())


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section(f"closest calls of {len(_closest)} measures")
    worst = {}
    for used, name, measure in sorted(_closest, key=lambda call: -call[0]):
        worst.setdefault(
            (name.partition("[")[0], measure.subject.split(", ")[-1]), (used, name, measure)
        )
    for used, name, measure in worst.values():
        if used:
            terminalreporter.line(
                f"{used:4.0%} {name} {measure.subject}: {measure.got:.5g}, {measure.allowed}"
            )

"""Which nights make a baseline. tests/ci/test_templates.py runs the whole job."""

from datetime import timedelta
from itertools import count

import pytest

from generated_reports import check, timed, write
from simulated_history import FIRST_NIGHT
from te_conformance.cli import main
from te_conformance.store import baselines


@pytest.fixture
def night(tmp_path, capsys):
    days = count()

    def add(checks, *options, **setting):
        day = next(days)
        report = write(tmp_path / str(day), checks, started=FIRST_NIGHT + timedelta(day), **setting)
        status = main(["nights", str(tmp_path), str(report), "--add", *options])
        return status, capsys.readouterr().out

    return add


@pytest.fixture
def saved(tmp_path):
    def runs(key="gemm", model="made-up"):
        entries = baselines.load(tmp_path / f"baselines/{model}.json").benchmarks
        return [run.median_ms for run in entries[f"te/{key}-fp8"].runs]

    return runs


def test_slow_and_failed_nights_do_not_count_even_if_they_are_most(night, saved):
    for ms in (2, 1, 2, 2, 2, 2):
        _, said = night([timed("gemm", ms)])
    assert "still needed: 4" in said
    assert "still needed: 4" in night([timed("gemm", 1), check("x", "failed")], status="failed")[1]
    for ms in (1.1, 1, 0.9, 1):
        _, said = night([timed("gemm", ms)])
    assert ("Now commit" in said, saved()) == (True, [1, 1.1, 1, 0.9, 1])


def test_later_nights_only_add_timings(night, saved):
    for _ in range(5):
        night([timed("gemm", 1)])
    for _ in range(5):
        _, said = night([timed("gemm", 1.2), timed("new", 3)], "--require=baseline")
    assert (saved(), saved("new"), "commit" in said) == ([1] * 5, [3] * 5, False)


def test_each_model_of_gpu_has_its_own_nights(night, saved):
    for _ in range(5):
        night([timed("gemm", 1)], model="a")
        night([timed("gemm", 2)], model="b")
    assert (saved(model="a"), saved(model="b")) == ([1] * 5, [2] * 5)


def test_a_required_baseline_that_is_lost_is_not_built_again(night, tmp_path):
    for _ in range(6):
        status, said = night([timed("gemm", 1)], "--require=baseline")
    assert (status, "is lost" in said, (tmp_path / "baselines").exists()) == (1, True, False)

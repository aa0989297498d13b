"""`te-conformance compare`, on made-up reports."""

import pytest

from generated_reports import STACK, check, timed, write
from te_conformance.cli import main
from te_conformance.store.results import Measured


@pytest.fixture
def compare(tmp_path, capsys, monkeypatch):
    def of(*nights, **last):
        for index, checks in enumerate(nights, 1):
            write(tmp_path / f"night{index}", checks, **(last if index == len(nights) else {}))
        status = main(["compare", *(f"night{index + 1}" for index in range(len(nights)))])
        return status, capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return of


@pytest.mark.parametrize("outcome", ["failed", "skipped", "xfailed", "absent"])
def test_a_check_that_no_longer_passes_is_a_regression(compare, outcome):
    status, output = compare(
        [check("test_a")], [] if outcome == "absent" else [check("test_a", outcome)]
    )
    assert (status, f"test_a[te]: passed -> {outcome} in night2" in output) == (1, True)


def test_improvements_and_a_new_stack_are_only_listed(compare):
    before, after = (
        [check("test_a", "xfailed"), timed("gemm", 2)],
        [check("test_a"), timed("gemm", 1)],
    )
    status, output = compare(before, after, stack=STACK | {"TE": "2.1"})
    assert status == 0
    for change in ("TE 2.0 -> 2.1", "xfailed -> passed", "faster by -50.0%"):
        assert change in output


def test_a_growing_error_is_listed(compare):
    def using(share):
        return [
            check(
                "test_a",
                measures=[Measured(subject="gain", got=1, allowed="", used=share, passed=True)],
            )
        ]

    assert "error grew from 10% to 80% of its limit" in compare(using(0.1), using(0.8))[1]


def test_an_incomplete_run_is_a_regression(compare):
    status, output = compare([], [], status="incomplete")
    assert (status, "incomplete during test_soak[te]" in output) == (1, True)


def test_memory_growth_is_a_regression(compare):
    assert compare([timed("gemm", 1)], [timed("gemm", 1, memory=2**31)])[0] == 1


def test_the_night_on_which_a_step_began_is_named(compare):
    status, output = compare(*([timed("gemm", ms)] for ms in (1, 1.01, 0.99, 1.1, 1.11, 1.09)))
    assert (status, "slower by +10.0% since night4" in output) == (1, True)


def test_one_odd_night_in_the_past_is_no_step(compare):
    status, output = compare(*([timed("gemm", ms)] for ms in (1, 1.01, 1.5, 1, 0.99, 1)))
    assert (status, "steady at 1 ms" in output) == (0, True)


def test_a_missing_report_is_an_error(tmp_path, capsys):
    assert main(["compare", str(tmp_path), str(tmp_path)]) == 2
    assert "results.json: No such file" in capsys.readouterr().err

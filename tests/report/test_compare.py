"""`te-conformance compare`, on made-up reports."""

import pytest
from packaging.version import Version

from generated_reports import STACK, check, timed, write
from support import ROOT
from te_conformance import __version__
from te_conformance.cli import main
from te_conformance.store import results, upgrades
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
    for change in ("TE 2.0 -> 2.1", "xfailed -> passed", "faster by 50.0%"):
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
    assert (status, "slower by 10.0% since night4" in output) == (1, True)


def test_one_odd_night_in_the_past_is_no_step(compare):
    status, output = compare(*([timed("gemm", ms)] for ms in (1, 1.01, 1.5, 1, 0.99, 1)))
    assert (status, "steady at 1 ms" in output) == (0, True)


def test_a_missing_report_is_an_error(tmp_path, capsys):
    assert main(["compare", str(tmp_path), str(tmp_path)]) == 2
    assert "results.json: No such file" in capsys.readouterr().err


def test_a_whole_step_may_have_an_odd_night(compare):
    nights = ([timed("step_large", ms), timed("gemm", ms)] for ms in (1, 1.01, 0.99, 1.1))
    output = compare(*nights)[1]
    assert "te/step_large-fp8: steady" in output
    assert "te/gemm-fp8: slower" in output


COMPILED = "test_compiled_errs_as_eager_does"
MOVED = check(COMPILED, parameters="inductor-Linear-bf16_current_hybrid")
OLD, NEW = {"suite": "0.1.0"}, {"suite": "0.2.0"}
FULL = {"level": "full"}


@pytest.mark.parametrize(
    ("gone", "settings", "notice"),
    [
        (MOVED, [OLD, NEW], "moved to --level full in te-conformance 0.2.0"),
        (MOVED, [OLD, NEW, NEW], "moved to --level full"),
        (MOVED, [OLD, {"suite": "0.10.0"}], "moved to --level full"),
        (MOVED, [OLD | FULL, NEW | FULL], None),
        (MOVED, [OLD, NEW, NEW | FULL], None),
        (MOVED, [OLD | FULL, NEW], None),
        (MOVED, [OLD, OLD], None),
        (MOVED, [OLD, OLD, NEW], None),
        (MOVED, [NEW, NEW], None),
        (MOVED, [{"suite": "mine"}, NEW], None),
        (check(COMPILED, parameters="aot_eager-Linear"), [OLD, NEW], None),
        (check("test_old"), [OLD | FULL, NEW | FULL], "retired in te-conformance 0.2.0"),
        (check("test_old"), [NEW, NEW], None),
    ],
)
def test_an_absent_check_is_a_notice_only_if_the_upgrade_took_it(
    tmp_path, capsys, monkeypatch, gone, settings, notice
):
    monkeypatch.setitem(upgrades.RETIRED_CHECKS, "test_old[*]", "0.2.0")
    nights = [write(tmp_path / str(i), [gone] * (i == 0), **s) for i, s in enumerate(settings)]
    status = main(["compare", *map(str, nights)])
    [line] = [line for line in capsys.readouterr().out.splitlines() if "passed -> absent" in line]
    assert status == (0 if notice else 1)
    assert notice in line if notice else "te-conformance" not in line.rpartition("/")[2]


def test_a_moved_check_that_fails_is_still_a_regression(tmp_path):
    failed = MOVED.model_copy(update={"outcome": "failed"})
    nights = write(tmp_path / "1", [MOVED], **OLD), write(tmp_path / "2", [failed], **NEW)
    assert main(["compare", *map(str, nights)]) == 1


def test_the_first_releases_report_compares_with_this_ones(tmp_path, capsys):
    path = ROOT / "tests/data/results-1.json"
    old = results.load(path)
    new = write(tmp_path / "new", old.checks, **old.setting.model_dump() | {"suite": __version__})
    assert main(["compare", str(path), str(new)]) == 0
    assert f"te-conformance 0.1.0 -> {__version__}" in capsys.readouterr().out


def test_the_tables_name_no_future_release():
    checks = upgrades.MOVED_TO_FULL | upgrades.RETIRED_CHECKS
    workloads = upgrades.ADDED_WORKLOADS | upgrades.RETIRED_WORKLOADS
    assert max(map(Version, (checks | workloads).values())) <= Version(__version__)

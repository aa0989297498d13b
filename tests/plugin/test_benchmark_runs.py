"""Saving and comparing, end to end: each hole in pytest-benchmark's own comparison is closed.

The clock is scripted, so that these tests do not depend on how busy the machine is.
"""

import json
import shutil

import pytest

from generated_reports import timing
from machines import H100
from support import ROOT, run_pytest
from te_conformance.store import baselines
from te_conformance.timing import saved_runs

SPEED = ROOT / "suite/te_conformance/checks/test_speed.py"
TWO = (SPEED, "--target=torch", "-k", "gemm_fprop")
FP8 = "torch/gemm_fprop_256x256x512-bf16_delayed_hybrid"
THROTTLED = """
from te_conformance.machine.telemetry import Telemetry
Telemetry.disturbance = lambda *args: "the GPU was throttled (power brake)"
"""
NO_WORK = """
import torch
torch._scaled_mm = lambda a, b, *_, out_dtype, **__: torch.zeros(len(a), 512, dtype=out_dtype)
"""
UPGRADED = """
from te_conformance.store import upgrades
upgrades.ADDED_WORKLOADS["*/gemm_fprop_*delayed*"] = upgrades.RETIRED_WORKLOADS["*/old-*"] = "0.2.0"
"""
EXCLUSIVE = """
import dataclasses, machines
from te_conformance import processes
gpu = dataclasses.replace(machines.H100.gpu, exclusive=True)
machines.MACHINES["exclusive"] = dataclasses.replace(machines.H100, gpu=gpu)
machines.pretend("exclusive")
def no_child(*args):
    raise AssertionError("a child cannot open the card")
processes.start = no_child
"""


def taking(ms, host=None):
    return f"""
from te_conformance.timing import timer
timer.measure = lambda *args: timer.Timing([{ms} / 1000] * 20, {host})
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    run = run_pytest(folder, *TWO, "--save-baseline", f"--baselines={folder}", plugin=taking(1))
    assert run.status == 0, run.output
    [path] = folder.glob("*.json")
    return path


@pytest.fixture
def baseline(saved, tmp_path):
    return tmp_path / shutil.copy(saved, tmp_path)


@pytest.fixture
def run(tmp_path):
    def with_baselines(*args, ms=1, plugin=""):
        return run_pytest(
            tmp_path, *TWO, f"--baselines={tmp_path}", *args, plugin=taking(ms) + plugin
        )

    return with_baselines


def edit(path, change):
    data = json.loads(path.read_text())
    change(data["benchmarks"])
    path.write_text(json.dumps(data))


def test_a_cpus_baseline_is_named_as_one(saved):
    assert saved.name.startswith("cpu-")


def test_same_passes_and_pytest_benchmark_gets_the_samples(baseline, run, tmp_path):
    edit(baseline, lambda entries: entries[FP8]["conditions"]["stack"].update(torch="2.0"))
    done = run(
        "--benchmark-compare", "--require=baseline", f"--benchmark-json={tmp_path}/out", ms=1.1
    )
    assert (done.status, "speed: 2 same" in done.output) == (0, True)
    assert "changed since the baseline: torch 2.0 -> " in done.output
    stats = json.loads((tmp_path / "out").read_text())["benchmarks"][0]["stats"]
    assert (stats["rounds"], stats["median"]) == (20, pytest.approx(0.0011))


def test_slower_is_an_ordinary_failure_without_a_gate_flag(baseline, run):
    done = run("--benchmark-compare", ms=3)
    assert (done.status, done.count("failures")) == (1, 2)
    assert "slower: time over the baseline's 1 ms is +200%: now 3 ms" in done.output


def test_every_kind_of_workload_fails_when_slower(tmp_path):
    kinds = "step_small or gemm_fprop or cast_512 or RMSNorm or generate_small"
    each = (SPEED, "--level=full", "--target=torch", f"--baselines={tmp_path}", "-k", kinds)
    assert run_pytest(tmp_path, *each, "--save-baseline", plugin=taking(1)).status == 0
    done = run_pytest(tmp_path, *each, "--benchmark-compare", plugin=taking(3))
    assert (done.count("tests"), done.count("failures")) == (10, 10)
    assert "speed: 10 slower" in done.output


def test_a_smaller_slowdown_is_confirmed_in_a_fresh_process(baseline, run):
    done = run("--benchmark-compare", "-k", "gemm_fprop and delayed", ms=2)
    assert (done.status, "measured in 2 processes" in done.output) == (1, True)


def test_in_exclusive_process_mode_a_slowdown_is_confirmed_without_a_child(tmp_path):
    one = (SPEED, "--target=torch", "-k", "sweep_512 and delayed", f"--baselines={tmp_path}")
    entries = {"torch/sweep_512-bf16_delayed_hybrid": timing("sweep_512", 1).entry}
    baselines.save(tmp_path / f"{H100.model}.json", H100.device, entries, extend=False)
    done = run_pytest(tmp_path, *one, "--benchmark-compare", plugin=EXCLUSIVE + taking(1.11, 1e-5))
    assert (done.status, "was measured twice in one process" in done.output) == (1, True)


def test_compare_fail_sets_the_threshold(baseline, run):
    assert run("--benchmark-compare", "--benchmark-compare-fail=median:400%", ms=2).status == 0


def test_memory_growth_fails(baseline, run):
    edit(baseline, lambda entries: entries[FP8].update(peak_memory_bytes=1000))
    done = run("--benchmark-compare")
    assert (done.count("failures"), "peak memory in MiB: got" in done.output) == (1, True)


def test_a_kernel_that_does_nothing_fails_and_is_not_saved(baseline, run):
    before = baseline.read_text()
    done = run("--save-baseline", ms=0.1, plugin=NO_WORK)
    assert (done.status, done.count("failures")) == (1, 1)
    assert "baseline not saved: the run did not pass" in done.output
    assert baseline.read_text() == before


def test_a_rate_beyond_the_peak_fails(tmp_path):
    on_an_h100 = (
        "import machines; machines.pretend('H100')\n"
        "from te_conformance.machine import telemetry\n"
        "from te_conformance.timing import timer\n"
        "telemetry.Card.max_sm_clock_mhz = lambda card: 1980\n"
        "timer.by_triton = lambda call: None\n"
    )
    selection = (SPEED, "--target=torch", "-k", "sweep_512 and delayed")
    done = run_pytest(tmp_path, *selection, plugin=on_an_h100 + taking(0.0002))
    assert (done.status, "share of the card's dense peak: got 1.88" in done.output) == (1, True)


def test_a_throttled_run_is_inconclusive_and_not_saved(baseline, run):
    done = run("--benchmark-compare", ms=3, plugin=THROTTLED)
    assert (done.status, "inconclusive (2): the GPU was throttled" in done.output) == (0, True)
    required = run("--benchmark-compare", "--require=baseline", ms=3, plugin=THROTTLED)
    assert (required.status, "nothing could be judged" in required.output) == (1, True)
    saving = run("--save-baseline", plugin=THROTTLED)
    assert (saving.status, "not saved: the GPU was throttled" in saving.output) == (1, True)


def test_another_cards_file_is_never_used(baseline, run):
    baseline.rename(baseline.with_name("nvidia-l4-58sm.json"))
    done = run("--benchmark-compare", "--benchmark-compare-fail=median:10%", ms=3)
    assert (done.status, "no baseline, so nothing was judged" in done.output) == (0, True)
    required = run("--benchmark-compare", "--require=baseline")
    assert (required.status, "--require baseline: there is no cpu-" in required.output) == (4, True)


def test_a_renamed_benchmark_is_named_and_fails_when_required(baseline, run):
    edit(baseline, lambda entries: entries.update({"torch/old-bf16": entries.pop(FP8)}))
    # The tables excuse nothing: the release that made those changes saved this baseline.
    done = run("--benchmark-compare", "--require=baseline", plugin=UPGRADED)
    assert (done.status, done.count("failures")) == (1, 1)
    assert f"no baseline for: {FP8}" in done.output
    assert "vanished or renamed since the baseline: torch/old-bf16" in done.output


def test_what_an_upgrade_added_or_retired_is_a_notice(baseline, run):
    def as_the_first_release_saved_it(entries):
        entries["torch/old-bf16"] = entries.pop(FP8)
        for entry in entries.values():
            del entry["conditions"]["stack"]["te-conformance"]

    edit(baseline, as_the_first_release_saved_it)
    done = run("--require=baseline", plugin=UPGRADED)
    assert (done.status, "changed since the baseline" in done.output) == (0, False)
    assert f"so not judged (--save-baseline adds them): {FP8}" in done.output
    assert "notice: retired since the baseline: torch/old-bf16" in done.output


def test_a_raised_version_is_a_notice_but_something_must_be_judged(baseline, run):
    raised = "from te_conformance.timing.workloads import Gemm; Gemm.version = 2"
    done = run("--require=baseline", plugin=raised)
    assert (done.count("failures"), "notice: newer than the baseline" in done.output) == (0, True)
    assert "no baseline for" not in done.output
    assert (done.status, "nothing could be judged" in done.output) == (1, True)


def test_other_selections_levels_and_targets_have_not_vanished(baseline, run):
    others = ["torch/sweep_64-bf16", "torch/Linear_128-bf16_current_hybrid", "te/anything"]
    edit(baseline, lambda entries: entries.update(dict.fromkeys(others, entries[FP8])))
    assert run("--benchmark-compare", "--require=baseline").status == 0


def test_a_corrupt_file_stops_the_run_even_with_warnings_as_errors(baseline, run):
    baseline.write_text("{")
    done = run("--benchmark-compare", "-Werror")
    assert (done.status, f"unusable baseline {baseline}" in done.output) == (4, True)
    assert "collected" not in done.output


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--benchmark-disable"], "nothing is timed"),
        (["-n1"], "nothing is timed"),
        (["--benchmark-compare-fail=median:5%", "--benchmark-compare-fail=min:9%"], "given twice"),
        (["--benchmark-compare-fail=median:7.5%"], "Could not parse value"),
        (["--benchmark-compare-fail=mean:5%"], "compared by median"),
        (["suite"], "took the path suite for a run id"),
    ],
)
def test_traps_are_refused(baseline, run, args, message):
    done = run("--benchmark-compare", *args)
    assert (done.status, message in done.output) == (4, True)


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("theirs")
    option = f"--benchmark-storage={folder}"
    assert run_pytest(folder, *TWO, option, "--benchmark-save=first", plugin=taking(1)).status == 0
    return option


@pytest.mark.parametrize(
    ("args", "ms", "status", "message"),
    [
        (["0001", "--require=baseline"], 1.1, 0, "speed: 2 same, against "),
        (["0001"], 3, 1, "slower: time over the baseline's 1 ms is +200%: now 3 ms"),
        (["0001", "--benchmark-compare-fail=median:1%"], 1.02, 0, "speed: 2 inconclusive"),
        (["0001", "--benchmark-compare-fail=min:5%"], 1.1, 1, "--benchmark-compare-fail: test_"),
        (["0002"], 1, 4, "0002: no readable run with that id"),
    ],
)
def test_a_run_saved_by_pytest_benchmark_is_judged_by_our_rule(
    storage, run, args, ms, status, message
):
    done = run(storage, "--benchmark-compare", *args, ms=ms)
    assert (done.status, message in done.output) == (status, True), done.output
    assert "Traceback" not in done.output


def test_a_run_saved_on_another_model_is_refused():
    saved = {"extra_info": saved_runs.extra_info(timing("sweep_512", 1), "nvidia-l4-58sm")}
    with pytest.raises(ValueError, match="measured on nvidia-l4-58sm"):
        saved_runs.entries([saved], H100.model)


@pytest.mark.parametrize(
    ("args", "shown"), [([], False), (["-v"], True), (["--benchmark-columns=min"], True)]
)
def test_pytest_benchmarks_tables_are_shown_on_request(run, args, shown):
    assert ("Name (time in" in run(*args).output) == shown

"""`te-conformance compare` as a nightly job uses it, on made-up reports."""

import json
import re
import tracemalloc
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import simulated_history as simulated
from generated_reports import STACK, check, timed, write
from te_conformance.cli import main
from te_conformance.report import history
from te_conformance.report.changes import Changes
from te_conformance.report.nights import Night
from te_conformance.store import results
from te_conformance.store.results import Evidence, Excuse

UPGRADED = {"stack": STACK | {"TE": "2.1"}}
ONE, MANY = [check("test_a")], [check("test_b", parameters=str(i)) for i in range(200)]


class Job:
    """Writes night-1, night-2 and so on, a day apart from 2026-01-01 on."""

    def __init__(self, capsys):
        self.capsys, self.names = capsys, []

    def night(self, checks, **setting):
        started = simulated.FIRST_NIGHT + timedelta(days=len(self.names))
        self.names.append(f"night-{len(self.names) + 1}")
        write(Path(self.names[-1]), checks, started=started, **setting)
        return self

    def times(self, times, name="gemm", **setting):
        for ms in times:
            self.night([timed(name, ms)], **setting)
        return self

    def compare(self, *options, names=None):
        status = main(["compare", *options, *(names or self.names)])
        return status, "".join(self.capsys.readouterr())

    def changes(self, *options):
        return Changes.model_validate_json(self.compare("--json", *options)[1])


@pytest.fixture
def job(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Job(capsys)


def altered(each, run=(), conditions=(), **fields):
    [result] = each.evidence.timings
    entry = result.entry
    update = {
        "runs": [entry.runs[0].model_copy(update=dict(run))],
        "conditions": entry.conditions.model_copy(update=dict(conditions)),
    }
    result = result.model_copy(update={"entry": entry.model_copy(update=update), **fields})
    return each.model_copy(update={"evidence": Evidence(timings=[result])})


@pytest.mark.parametrize("name", ["gemm", "step_large"])
@pytest.mark.parametrize(("slow", "fast", "worse"), [(1, 1, 1), (5, 2, 1), (12, 12, 1), (9, 5, 20)])
def test_a_slowdown_after_an_earlier_speed_up_fails(job, name, slow, fast, worse):
    status, output = job.times([2] * slow + [1] * fast + [1.3] * worse, name).compare()
    assert status == 1
    assert f"slower by 30.0% since night-{slow + fast + 1} (1 -> 1.3 ms)" in output


@pytest.mark.parametrize(
    "times",
    [[1, 1, 0.5, 1], [1, 1, 0.5, 1, 1, 1], [1] * 5 + [1.3] * 9 + [1], [2, 2, 2, 1, 1, 1]],
    ids=["fast yesterday", "fast once", "fixed tonight", "faster"],
)
def test_what_is_over_or_better_passes(job, times):
    assert job.times(times).compare()[0] == 0


def test_a_drift_is_called_gradual(job):
    status, output = job.times(1.005 ** np.arange(30), "step_large").compare()
    assert (status, "slower by 14.4%, gradually since night-1 " in output) == (1, True)
    assert " ms), against the reports before that ▁▁▁▂" in output


def test_one_slow_night_of_a_step_is_noted_and_a_second_fails(job):
    status, output = job.times([1] * 5 + [1.22], "step_large").compare()
    assert (
        status,
        "night-6 took 22.0% longer than that, 1.22 ms: too early to tell" in output,
    ) == (0, True)
    assert job.times([1.22], "step_large").compare()[0] == 1


def test_a_speed_up_has_no_minus_sign(job):
    assert "faster by 42.6% since night-2 (1 -> 0.574 ms)" in job.times([1, 0.574]).compare()[1]


def test_memory_is_held_against_its_lowest(job):
    for gib in (4, 1, 1, 2, 2):
        job.night([timed("gemm", 1, memory=gib * 2**30)])
    assert "peak memory 1024.0 -> 2048.0 MiB since night-4" in job.compare()[1]
    assert [job.compare()[0], job.compare("--accept=night-4")[0]] == [1, 0]


def test_a_timing_that_is_noisier_than_assumed_gets_its_own_limit(job):
    assert job.times([1, 1.3] * 8).compare()[0] == 0


@pytest.mark.parametrize(("setting", "status"), [({}, 0), (UPGRADED, 1)])
def test_kernels_that_speed_up_by_themselves_are_judged_as_steps(job, setting, status):
    job.night([timed("a", 1), timed("b", 1)]).night([timed("a", 0.92), timed("b", 1.1)], **setting)
    assert job.compare()[0] == status


def test_another_card_gets_more_room_until_it_has_its_own_history(job):
    job.times([1] * 9)
    for ms, status in [(1.06, 0)] * 9 + [(1.06, 0), (1.15, 1)]:
        assert job.night([altered(timed("gemm", ms), {"card": "b"})]).compare()[0] == status


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"disturbance": "it was throttled"}, "it was throttled"),
        ({"conditions": {"power_limit_w": 350}}, "the power limit is 350 W"),
    ],
)
def test_a_timing_that_is_not_compared_says_why(job, change, why):
    status, output = job.times([1, 1]).night([altered(timed("gemm", 2), **change)]).compare()
    assert (status, f"te/gemm-fp8: not compared, as {why}" in output) == (0, True)
    assert job.times([1]).compare()[0] == 0


def test_a_globs_order_is_named_and_by_time_mends_it(job):
    globbed = sorted(job.times([1] * 9 + [1.3]).names)
    output = job.compare(names=globbed)[1]
    assert "out of order" in output
    assert "night-9 is judged, though night-10 is the newest" in output
    status, output = job.compare("--by-time", names=globbed)
    assert (status, "since night-10" in output, "out of order" in output) == (1, True, False)


def slower_and_removed(job):
    for ms, checks in [(1, ONE)] * 3 + [(1.3, [])] * 3:
        job.night([timed("gemm", ms), *checks])
    return job


@pytest.mark.parametrize(
    ("values", "left"),
    [
        ([], {"te/gemm-fp8", "test_a[te]"}),
        (["night-3"], {"te/gemm-fp8", "test_a[te]"}),
        (["night-4"], set()),
        (["./night-6/"], set()),
        (["2026-01-03"], {"te/gemm-fp8", "test_a[te]"}),
        (["2026-01-04"], set()),
        (["2026-01-04T02:17:00Z"], set()),
        (["2026-01-04T03:16:00+01:00"], {"te/gemm-fp8", "test_a[te]"}),
        (["2025-12-01"], {"te/gemm-fp8", "test_a[te]"}),
        (["test_a@2026-01-04"], {"te/gemm-fp8"}),
        (["te/gemm*@night-4"], {"test_a[te]"}),
        (["test_a[te]@night-4", "te/*@night-5"], set()),
    ],
)
def test_accepting(job, values, left):
    changes = slower_and_removed(job).changes(*(f"--accept={value}" for value in values))
    assert {finding.subject for finding in changes.regressions} == left


def test_the_printed_acceptance_lasts_and_hides_nothing_later(job):
    [option] = [word for word in slower_and_removed(job).compare()[1].split() if "--acc" in word]
    assert job.compare(option)[0] == 0
    job.times([1.3] * 3)
    assert job.compare(option)[0] == job.compare(option, names=job.names[-2:])[0] == 0
    assert "since night-10 (1.3 -> 1.7 ms)" in job.times([1.7]).compare(option)[1]


@pytest.mark.parametrize("value", ["night-7", "2026-01-07", "2026-13-01", "", "test_a@", "1/4/26"])
def test_an_acceptance_that_names_no_night_so_far_is_refused(job, value):
    status, output = slower_and_removed(job).compare(f"--accept={value}")
    assert (status, f"--accept={value}: " in output) == (2, True)


@pytest.mark.parametrize("accepted", ["2026-01-03", "night-3", "*@night-3"])
def test_a_night_that_was_killed_accepts_nothing_that_it_did_not_see(job, accepted):
    for _ in range(2):
        job.night([timed("gemm", 1), *ONE, check("test_c")])
    job.night([], status="incomplete")
    job.night([timed("gemm", 2), check("test_a", "skipped"), known("test_c", "new")])
    regressions = job.changes(f"--accept={accepted}").regressions
    assert {finding.subject for finding in regressions} == {"te/gemm-fp8", "test_a[te]", "new"}
    assert job.compare("--accept=night-4")[0] == 0


def test_a_timing_that_cannot_be_judged_night_after_night_is_a_regression(job):
    job.times([1, 1])
    disturbed = altered(timed("gemm", 3), disturbance="it was shared")
    assert [job.night([disturbed]).compare()[0] for _ in range(5)] == [0, 0, 1, 1, 1]
    assert "it was shared; it has not been judged in 5 reports, since night-3" in job.compare()[1]
    assert [job.compare(f"--accept=night-{n}")[0] for n in (2, 5)] == [1, 0]
    assert "slower by 200.0%" in job.times([3]).compare("--accept=night-5")[1]


def test_so_is_one_whose_conditions_change_every_night(job):
    nights = ([altered(timed("gemm", 1), conditions={"power_limit_w": w})] for w in (7, 6, 5, 4))
    assert [job.night(checks) for checks in nights][-1].compare()[0] == 1


def test_a_failure_cannot_be_accepted(job):
    job.night(ONE).night([check("test_a", "failed")]).night([check("test_a", "failed")])
    assert job.compare("--accept=night-2")[0] == 1


def known(name, fault):
    return check(name, "xfailed", message=f"{fault}: it is wrong (TE >=2)")


def test_known_faults_gained_and_lost(job):
    job.night([known("a", "old"), check("b"), check("c"), known("d", "stays"), known("e", "under")])
    fatal = known("c", "not run, as it is fatal: new")
    checks = [check("a"), known("b", "new"), fatal, known("d", "stays"), known("e", "new")]
    for _ in range(2):
        changes = job.night(checks, **UPGRADED).changes()
        assert [(f.kind, f.subject, f.since, f.regression) for f in changes.findings] == [
            ("fault gained", "new", "night-2", True),
            ("fault lost", "old", "night-2", False),
            ("notice", "under", "night-2", False),
        ]
    output = job.compare()[1]
    assert "Fixed known issues:\n  old: it is wrong" in output
    assert "new in night-2; its checks before: 2 passed, 1 xfailed" in output
    assert job.compare("--accept=new@night-2")[0] == 0


def shipped(name, *ids):
    evidence = Evidence(known_issues=[Excuse(id=id) for id in ids])
    return check(name, "xfailed", message=f"{ids[0]}: it is wrong", evidence=evidence)


def test_an_issue_is_fixed_only_if_its_release_fixes_it(job):
    still_there, fixed = "delayed-wgrad-ignores-frozen-bias", "graphed-gradient-aliases-buffer"
    job.night([shipped("a", still_there), shipped("b", still_there, fixed)], stack={"TE": "2.12.0"})
    found = job.night([check("a"), check("b")], stack={"TE": "2.21.0"}).changes().findings
    assert [(f.kind, f.subject) for f in found if f.kind != "outcome"] == [
        ("notice", still_there),
        ("fault lost", fixed),
    ]
    assert "not known to be fixed" in found[0].text


def test_a_crash_that_becomes_a_silently_wrong_result_is_a_regression(job):
    crash, silent = (f"recompute-around-autocast-{end}" for end in ("raises", "freezes-scales"))
    job.night([*ONE, shipped("b", crash)], stack={"TE": "2.12.0"})
    job.night([*ONE, shipped("b", silent)], stack={"TE": "2.21.0"})
    status, output = job.compare()
    assert (status, "[crash]: fixed in night-2" in output) == (1, True)
    assert re.search(rf"Regressions:\n  {silent}.*\[silently wrong\]: new in night-2", output)
    assert job.compare(f"--accept={silent}@night-2")[0] == 0


def test_a_fault_whose_checks_did_not_run_is_neither_gained_nor_lost(job):
    job.night([*ONE, known("b", "old")]).night([*ONE, known("c", "new")])
    assert {finding.kind for finding in job.changes().findings} == {"outcome"}


@pytest.mark.parametrize(
    ("setting", "why"),
    [
        ({"level": "full"}, "the level was full and is quick"),
        ({}, "another selection of checks ran"),
        ({"model": "other"}, "the device was other and is made-up"),
        ({"simulated": True}, "the device was made-up (simulated) and is made-up"),
    ],
)
def test_reports_that_are_not_comparable_say_so_briefly(job, setting, why):
    status, output = job.night(ONE + MANY, **setting).night(ONE).compare()
    assert f"night-2 is not comparable with night-1: {why}" in output
    assert "200 checks: passed -> absent in night-2" in output
    assert (status, len(output.splitlines()) < 12) == (1, True)
    assert "test_b[te-199]" in job.compare("--all")[1]
    assert job.compare(names=["night-2", "night-1"])[0] == job.compare("--accept=night-2")[0] == 0


def test_another_devices_timings_are_not_compared_but_a_failure_still_shows(job):
    job.night([*ONE, timed("gemm", 1)], model="other")
    changes = job.night([check("test_a", "failed"), timed("gemm", 2)]).changes()
    assert [finding.subject for finding in changes.regressions] == ["test_a[te]"]


def test_a_night_that_was_cut_short_fails_briefly_and_leaves_no_trace(job):
    status, output = job.night(ONE + MANY).night(ONE, status="incomplete").compare()
    assert (status, len(output.splitlines()) < 8, "comparable" in output) == (1, True, False)
    assert job.night(ONE + MANY).changes().findings == []


def test_json(job):
    status, output = job.times([1]).night(ONE).times([2], **UPGRADED).compare("--json")
    data = json.loads(output)
    assert (status, data["format"], data["version"]) == (1, "te-conformance comparison", 1)
    assert data["reports"][2]["changed"] == {"TE": ["2.0", "2.1"]}
    assert [(t["verdict"], t["ms"]) for t in data["timings"]] == [("slower", [1, None, 2])]
    assert [f["ratio"] for f in data["findings"] if f["kind"] == "slower"] == [pytest.approx(2)]


def test_the_page_marks_stack_changes_on_each_trend_and_keeps_text_as_text(job):
    for ms, te in [(1, "2.0"), (1, "2.0"), (2, "<script>")]:
        job.night([timed("gemm", ms), timed("<script>", 1)], stack={"TE": te})
    assert job.compare("--html=new/page.html")[0] == 1
    page = Path("new/page.html").read_text()
    assert "<script>" not in page
    assert page.count("<polyline") == page.count('<use href="#frame"/>') == 2
    assert '<polyline points="50.0,106.0 270.0,106.0 490.0,16.0 "/>' in page
    assert "<title>night-3: TE 2.0 -&gt; &lt;script&gt;</title>" in page
    assert 'd="M490.0 13V106"' in page


def test_a_night_keeps_little_of_its_report(tmp_path):
    path = next(simulated.write_nights(tmp_path, 1, simulated.made_up_checks(300)))
    Night.of("first", results.load(path))
    tracemalloc.start()
    night = Night.of("second", results.load(path))
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(night.timings), kept < peak / 8) == (130, True)


@pytest.mark.parametrize("spread", ["either way", "only slower"])
def test_healthy_histories_are_quiet_and_a_drift_shows_by_night_30(spread):
    """With fewer kernels than `simulated_history.py rates` has, to save time."""
    rng = np.random.default_rng(0)
    steps = simulated.alarms(rng, spread, True, simulated.STEPS)
    assert (steps | simulated.alarms(rng, "1%", False, 6)).sum() <= 2
    for step in (True, False):
        assert simulated.caught(rng, spread, step, simulated.DRIFT * np.arange(30)) >= 95


@pytest.mark.parametrize(
    ("name", "spread"), [("gemm", "1%"), ("gemm", "either way"), ("step_", "either way")]
)
def test_the_simulation_has_the_commands_verdicts(job, name, spread):
    logs = simulated.SPREADS[spread](np.random.default_rng(1), (6, 30))
    logs += np.linspace(0, 1.5, 6)[:, None] * simulated.DRIFT * np.arange(30)
    for night in logs.T:
        job.night([timed(f"{name}{i}", ms) for i, ms in enumerate(np.exp(night))])
    nights = [Night.of(each, results.load(Path(each))) for each in job.names]
    found = [
        [trend.verdict == "slower" for trend in history.compare(nights[:n]).timings]
        for n in range(2, 31)
    ]
    step = name == "step_"
    assert found == [simulated.slower(logs[None, :, :n], step)[0].tolist() for n in range(2, 31)]
    assert (found[-1][0], found[-1][-1]) == (False, True)

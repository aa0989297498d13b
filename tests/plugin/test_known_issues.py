"""Known faults are shown, are strict, and hide nothing else."""

import re

import pytest

from support import ONE_CHECK, ROOT, run_pytest
from te_conformance.store import known_issues, results
from te_conformance.store.files import BadFile
from te_conformance.store.known_issues import Match

FILE = """version = 1
[[issue]]
check = "test_fp8_linear*[torch-Linear-smallest-*]"
torch = ">=2.7"
reason = "our cuBLAS is patched"
link = "https://example.org/1"
"""
VERSION_2 = """version = 2
[[issue]]
id = "ours"
title = "it is wrong"
[[issue.match]]
check = "test_marked*"
symptom = "^KeyError: .(a|b)"
"""


@pytest.fixture
def run(tmp_path):
    def with_file(text, *args):
        (tmp_path / "known.toml").write_text(text)
        option = f"--known-issues={tmp_path}/known.toml"
        return run_pytest(tmp_path, *ONE_CHECK, option, *args, FAULT="scale_ignored")

    return with_file


def test_a_known_fault_is_named_and_a_stale_pattern_reported(run):
    stale = '[[issue]]\ncheck = "test_gone"\nreason = "old"\n'
    done = run(FILE + stale, "-pfaults.plugin", "-k", "torch-Linear-smallest")
    assert done.status == 0
    assert (
        "known issue (2): our cuBLAS is patched (torch >=2.7, https://example.org/1)" in done.output
    )
    assert "known issue matches no check: test_gone" in done.output


def test_a_fixed_fault_is_noticed(run):
    done = run(FILE)
    assert (done.status, "known issue that no longer shows" in done.output) == (1, True)


WITH_A_SCRIPT = """version = 3
[[issue]]
id = "ours"
title = "it is wrong"
effect = "wrong"
script = "ours.py"
[[issue.match]]
check = "test_*"
symptom = "^known|^KeyError: .known"
"""
CHECKS = """
import pytest
from te_conformance.api import Measure
def test_passes(target, expect): expect(Measure("fine", 0, "", high=0))
@pytest.mark.parametrize("then", ["nothing", "other", "known_error", "other_error"])
def test_misses(target, expect, then):
    expect(Measure("known", 1, "", high=0))
    if then.endswith("error"):
        raise KeyError(then)
    expect(Measure("known", 1, "", high=0), Measure(then, then == "other", "", high=0))
"""
FAILS_ONCE = """
import itertools, pytest
from te_conformance.api import Measure
attempts = itertools.count()
@pytest.mark.parametrize("then", ["misses", "raises"])
def test_once(target, expect, then):
    expect(Measure("known" if next(attempts) else "other", 1, "", high=0))
    if then == "raises":
        raise KeyError("known")
"""


@pytest.fixture
def with_a_script(tmp_path):
    def run(ending, *args, more="", checks=CHECKS):
        runs = tmp_path / "runs"
        runs.touch()
        (tmp_path / "ours.py").write_text(
            f"print(file=open({str(runs)!r}, 'a'), flush=True)\n{ending}"
        )
        (tmp_path / "known.toml").write_text(
            WITH_A_SCRIPT.replace("[[issue.m", f"{more}\n[[issue.m")
        )
        (tmp_path / "test_own.py").write_text(checks)
        options = ("-pte_conformance.plugin", "--target=torch", f"--report={tmp_path}/out")
        known = f"--known-issues={tmp_path}/known.toml"
        done = run_pytest(tmp_path, tmp_path / "test_own.py", *options, known, *args)
        done.checks = {check.parameters: check for check in results.load(tmp_path / "out").checks}
        done.runs = len(runs.read_text())
        return done

    return run


def test_a_script_runs_once_and_excuses_only_what_its_bug_explains(with_a_script):
    done = with_a_script("raise SystemExit('BUG')")
    assert {name: check.outcome for name, check in done.checks.items()} == {
        "": "passed",
        "nothing": "xfailed",
        "other": "failed",
        "known_error": "xfailed",
        "other_error": "failed",
    }
    assert (done.status, done.runs, done.checks["other"].message[:6]) == (1, 1, "other:")


def test_a_bug_that_its_script_finds_gone_excuses_nothing(with_a_script):
    done = with_a_script("print('fine')", "-k", "passes or nothing")
    assert (done.status, done.checks["nothing"].outcome) == (1, "failed")
    assert "It is not ours, whose script finds that bug gone here" in done.output


@pytest.mark.parametrize(
    ("ending", "more", "why"),
    [
        ("raise KeyError(1)", "", "its script cannot run here: it raised KeyError: 1"),
        ("raise SystemExit(1)", "", "it exited with 1, and not with 'BUG'"),
        ("import os; os.abort()", "", "it ended its process"),
        ("print('fine')", "race = true", "only now and then"),
    ],
    ids=["traceback", "no verdict", "crash", "race"],
)
def test_the_range_decides_where_no_script_can(with_a_script, ending, more, why):
    done = with_a_script(ending, "-k", "passes or nothing", more=more)
    assert (done.status, done.checks["nothing"].outcome) == (0, "xfailed"), done.output
    assert re.search(f"ours goes by its range, because .*{why}", done.output), done.output


@pytest.mark.parametrize("then", ["misses", "raises"])
def test_a_retry_that_meets_only_the_bug_does_not_hide_the_first_failure(with_a_script, then):
    done = with_a_script("raise SystemExit('BUG')", "--reruns=1", "-k", then, checks=FAILS_ONCE)
    assert (done.status, "xfailed" in done.output) == (1, False), done.output


def test_no_script_runs_without_a_failure(with_a_script):
    done = with_a_script("raise SystemExit('BUG')", "-k", "passes")
    assert (done.status, done.runs) == (0, 0)


def test_a_fatal_fault_is_not_run_on_the_gpus_that_it_names(tmp_path):
    fatal = 'version = 1\n[[issue]]\ncheck = "*delayed*"\nreason = "it aborts"\nfatal = true\n'
    elsewhere = '[[issue]]\ncheck = "*current*"\nreason = "other"\ncapability = "==9.0"'
    (tmp_path / "known.toml").write_text(f'{fatal}capability = "==12.*"\n{elsewhere}')
    plugin = """
import machines, os
from te_conformance.targets.scaled_mm import casts
machines.pretend("RTX 5090")
casts.Caster.update = lambda *args: os.abort()
"""
    selection = ("-k", "test_fp8_linear and torch-Linear-smallest")
    done = run_pytest(tmp_path, *selection, f"--known-issues={tmp_path}/known.toml", plugin=plugin)
    assert (done.status, "1 passed" in done.output) == (0, True), done.output
    assert "(1): not run, as it is fatal: it aborts (compute capability ==12.*)" in done.output


def test_another_symptom_is_still_a_failure(run):
    assert run(FILE + 'symptom = "KeyError"', "-pfaults.plugin").status == 1


def test_a_bad_file_stops_the_run(run):
    done = run(FILE.replace("reason", "raeson"))
    assert (done.status, "known.toml: issue > 0 > reason: Field required" in done.output) == (
        4,
        True,
    )


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("test_a", True),
        ("test_a[te-*]", True),
        ("*bf16*", True),
        ("test_a[torch-*]", False),
        ("test", False),
    ],
)
def test_patterns(pattern, matches):
    assert Match(check=pattern).covers("test_a[te-bf16]") == matches


def test_a_file_saved_on_windows_loads(tmp_path):
    (tmp_path / "known.toml").write_bytes(FILE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert known_issues.load(tmp_path / "known.toml")[0].title == "our cuBLAS is patched"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (FILE.replace(">=2.7", "2.7 to 2.9"), "Invalid specifier"),
        ("version = 4", "upgrade"),
        (WITH_A_SCRIPT, "there is no script .*ours.py"),
        (WITH_A_SCRIPT.replace('"wrong"', '"bad"'), "effect: Input should be 'wrong'"),
        (WITH_A_SCRIPT.partition("[[issue.match")[0], "at least one `match` or `job`"),
        (VERSION_2.replace('id = "ours"', ""), "issue > 0 > id: Field required"),
        (VERSION_2.replace("ours", "Our Bug"), "id: String should match"),
        (VERSION_2 + VERSION_2.partition("\n")[2], "'ours' appears twice"),
        (VERSION_2.replace("b)", "b"), "symptom: .* not a regular expression"),
        (VERSION_2 + 'modules = ["Linear"]', "either `check`"),
        (VERSION_2 + 'recipes = ["fp8"]', "unknown recipe 'fp8'"),
        (VERSION_2.replace("check", "excluding"), "`excluding` needs `check`"),
        (VERSION_2.partition("check")[0], "an empty match"),
        (VERSION_2.partition("[[issue.match]]")[0] + "match = []", "at least 1 item"),
        ("[", "parsed"),
    ],
)
def test_bad_files_name_their_cause(tmp_path, text, cause):
    (tmp_path / "known.toml").write_text(text)
    with pytest.raises(BadFile, match=cause):
        known_issues.load(tmp_path / "known.toml")


def test_a_file_of_version_1_keeps_its_meaning():
    issues = known_issues.load(ROOT / "tests/data/known-issues-1.toml")
    (issue,) = (issue for issue in issues if "aliases" in issue.title)
    (match,) = issue.match
    assert issue.summary.startswith("a graphed module's .grad aliases")
    assert match.covers("test_cuda_graphs_equal_eager[te-bf16-two_microbatches]")
    assert (match.shows_in("grad(0.weight)"), match.shows_in("grad0.weight")) == (True, False)


@pytest.mark.parametrize(
    ("fields", "culprits"),
    [
        ({"symptom": "x"}, []),
        ({"check": "*"}, None),
        ({"modules": ["Linear"], "recipes": ["bf16", "delayed"]}, []),
        ({"modules": ["LayerNormLinear"]}, None),
        ({"recipes": ["current"]}, None),
        ({"options": ["tied|micro*", "checkpoint*"]}, ["checkpoint_inside", "microbatches"]),
        ({"options": ["frozen", "tied"]}, None),
        ({"options": ["frozen", "!tied|graph*"]}, ["frozen"]),
        ({"options": ["frozen", "!tied|micro*"]}, None),
    ],
)
def test_rows_of_the_grid(fields, culprits):
    options = ["checkpoint_inside", "frozen", "microbatches"]
    assert Match(**fields).culprits("Linear", "delayed", options) == culprits


def test_a_file_of_version_2_keeps_its_meaning():
    issues = {i.id: i for i in known_issues.load(ROOT / "tests/data/known-issues-2.toml")}
    assert (len(issues), any(issue.script for issue in issues.values())) == (129, False)
    assert issues["recompute-updates-scales-repeatedly"].harmless
    assert issues["router-misranks-negative-scores"].only_on_gpu
    assert issues["calibration-records-no-amax"].match[0].shows_in("0.0 should be 3")


@pytest.mark.parametrize(
    ("failure", "shows"),
    [
        ("step 0, output: got 9\n  where: the two runs are 0.01 of their norm apart", False),
        ("step 1, output: got 9\n  where: the two runs are 0.01 of their norm apart", True),
        ("step 1, output: got 9\n  where: the two runs are 1 of their norm apart", False),
        ("step 2, grad(weight), distance from the plain run: got 0.5, allowed", True),
        ("step 2, grad(weight), distance from the plain run: got nan, allowed", False),
        ("0.input scale after step 0: got 1\n  where: the two runs are 1 of their", True),
    ],
)
def test_a_bug_explains_a_difference_only_up_to_its_size(failure, shows):
    assert Match(symptom="step", most_apart=[0, 0.8, 0.8]).shows_in(failure) == shows

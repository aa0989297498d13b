"""Known faults are shown, are strict, and hide nothing else."""

import pytest

import known_issues_table
from support import ONE_CHECK, ROOT, run_pytest
from te_conformance.store import known_issues
from te_conformance.store.files import BadFile
from te_conformance.store.known_issues import Issue, Match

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
        "known fault (2): our cuBLAS is patched (torch >=2.7, https://example.org/1)" in done.output
    )
    assert "known issue matches no check: test_gone" in done.output


def test_a_fixed_fault_is_noticed(run):
    done = run(FILE)
    assert (done.status, "known issue that no longer shows" in done.output) == (1, True)


ON_DESCRIBED = """
import dataclasses, pathlib, machines
from te_conformance.plugin import known_issues
te = dataclasses.replace(machines.TE, version={version!r}, simulated={simulated})
machines.MACHINES["here"] = dataclasses.replace(machines.H100, te=te)
machines.pretend("here")
known_issues.SHIPPED = pathlib.Path({shipped!r})
"""


@pytest.mark.parametrize(
    ("version", "simulated", "seen", "status"),
    [
        ("2.21.0", False, "false", 0),
        ("2.21.0", False, "true", 1),
        ("2.21.0", True, "false", 1),
        ("2.22.0", False, "true", 0),
    ],
)
def test_a_shipped_fault_must_show_only_where_it_was_reproduced(
    tmp_path, version, simulated, seen, status
):
    shipped = tmp_path / "shipped.toml"
    shipped.write_text(f"{FILE}seen_on_gpu = {seen}")
    plugin = ON_DESCRIBED.format(version=version, simulated=simulated, shipped=str(shipped))
    done = run_pytest(tmp_path, *ONE_CHECK, plugin=plugin)
    assert done.status == status, done.output
    assert ("notice (1): a known fault did not show here: our cuBLAS" in done.output) == (
        not status
    )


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
    ("versions", "te", "applies"),
    [
        ("<2.19", "2.18.0", True),
        ("<2.19", "2.19.0.dev0+abc", False),
        (">=2.19", "2.19.0.dev0+abc", True),
        (">=2.19", None, False),
    ],
)
def test_version_ranges(versions, te, applies):
    for of_issue, of_match in [(versions, None), (None, versions)]:
        issue = Issue(id="x", title="y", te=of_issue, match=[Match(check="z", te=of_match)])
        assert bool(issue.narrowed_to({"te": te, "torch": "2.7", "capability": None})) == applies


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
        ("version = 3", "upgrade"),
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


def test_a_check_can_name_its_own_known_issue(tmp_path):
    rows = '[[issue]]\nid = "row"\ntitle = "its own"\n'
    rows += 'match = [{modules = ["Linear"]}, {modules = ["RMSNorm"], te = "<2"}]'
    (tmp_path / "known.toml").write_text(VERSION_2 + rows)
    (tmp_path / "test_own.py").write_text("""
import pytest
def test_plain(target, known_issues):
    assert [match.modules for match in known_issues[1].match] == [["Linear"]]
    pytest.xfail(known_issues[1].summary)
def test_marked(target, known_issues): pytest.xfail(known_issues[1].summary)
def test_marked_and_failing(target): raise KeyError("b")
""")
    args = ("-pte_conformance.plugin", "--target=torch", f"--known-issues={tmp_path}/known.toml")
    output = run_pytest(tmp_path, tmp_path / "test_own.py", *args).output
    assert "known fault (2): row: its own\n" in output
    assert "known fault (1): ours: it is wrong\n" in output


def test_shipped_issues_say_who_is_affected_and_what_to_do():
    issues = known_issues.load(known_issues.SHIPPED)
    assert [issue.id for issue in issues if not (issue.affects and issue.workaround)] == []


def test_the_manuals_table_is_up_to_date():
    page = known_issues_table.PAGE.read_text()
    assert page == known_issues_table.updated_page(), "run ci/known-issues-table"

"""`te-conformance known-issues`. tests/on_te has `--check`."""

import json

import pytest

from support import command, python
from te_conformance.cli import main

FIXED_IN_2_19 = "graphed-gradient-aliases-buffer"
OVERWRITES = "delayed-wgrad-overwrites"


@pytest.fixture
def ask(capsys):
    def run(*args):
        status = main(["known-issues", *map(str, args)])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run


@pytest.fixture
def job(tmp_path):
    def write(*words, te="2.12.0"):
        observed = {"te": te, "uses": [{"of": "Linear", "recipe": "delayed", "words": words}]}
        model = {"format": "te-conformance model", "version": 2, "name": "ours", "layers": []}
        (tmp_path / "job.json").write_text(json.dumps(model | {"observed": observed}))
        return f"--model={tmp_path}/job.json"

    return write


def ids(ask, *args, key="id"):
    return {i["id"]: i.get(key) for i in json.loads(ask(*args, "--json")[1])["issues"]}


def test_it_ranks_the_installed_te_without_importing_it_or_torch(tmp_path):
    (tmp_path / "transformer_engine-2.12.0.dist-info").mkdir()
    (tmp_path / "transformer_engine-2.12.0.dist-info/METADATA").write_text("Version: 2.12.0+abc")
    code = "import sys; sys.modules['torch'] = sys.modules['transformer_engine'] = None; "
    done = python(
        tmp_path, "-c", code + "from te_conformance import cli; cli.main(['known-issues'])"
    )
    *lines, _, total = done.printed.splitlines()
    assert total == f"{len(lines)} known issue(s) in TE 2.12.0 (installed)."
    effects = list(dict.fromkeys(line[:15].strip() for line in lines))
    assert effects == ["silently wrong", "NaN", "crash", "memory", "time", "by design"]


@pytest.mark.parametrize(
    ("te", "listed", "notice"),
    [("all", True, False), ("2.19.0.dev0", False, False), ("3", False, True), ("1.13", True, True)],
)
def test_other_releases(ask, te, listed, notice):
    status, output = ask("--te", te)
    assert (status, FIXED_IN_2_19 in output, "notice: " in output) == (0, listed, notice)


def test_one_in_full(ask):
    output = ask("checkpoint-drops-scales-after-bf16-pass")[1]
    facts = ("effect: silently wrong", "Megatron: no setting", "Accelerate: mixed_precision")
    assert all(text in output for text in (*facts, "source: module/", "no public report"))
    assert max(map(len, output.splitlines())) <= 100


def test_an_upgrade(ask):
    changes = ids(ask, "--te=2.12.0", "--to=2.21.0", key="change")
    wanted = {FIXED_IN_2_19: "fixed", OVERWRITES: "remaining"}
    assert changes.items() >= (wanted | {"delayed-checkpoints-are-refused": "new"}).items()
    assert "ops-grouped-needs-new-cublas" not in changes  # It came and went in between.


@pytest.mark.parametrize(
    "text",
    [
        "cannot pickle",
        "CANNOT  pickle '_thread.lock'",
        "Traceback:\n  File x\nTypeError: cannot pickle\n '_thread.lock' object",
        "deepcopy lock",
    ],
)
def test_search(ask, text):
    assert list(ids(ask, "--search", text)) == ["delayed-wgrad-prevents-deepcopy"]


def test_a_search_that_finds_nothing_says_so(ask):
    assert ask("--search", "out of cheese") == (0, "0 known issue(s) in TE 2.1 to 2.21.\n")


def test_a_hit_exits_1_until_it_is_accepted(ask, job):
    model = job("delay_wgrad_compute", "microbatches")
    status, output = ask(model)
    assert (status, output.split()[2]) == (1, f"{OVERWRITES}:")
    assert "On TE 2.12.0, 1 known issue(s) hit ours" in output
    assert ask(model, f"--accept-issue={OVERWRITES}")[0] == 0


@pytest.mark.parametrize("picked", [FIXED_IN_2_19, "--search=cannot pickle"])
def test_asking_about_one_issue_hides_no_other_hit(ask, job, picked):
    status, output = ask(job("delay_wgrad_compute", "microbatches"), picked)
    assert (status, f"--accept-issue={OVERWRITES}" in output) == (1, True)
    assert (f"{FIXED_IN_2_19} does not hit" in output) == (picked == FIXED_IN_2_19)


@pytest.mark.parametrize(
    "words", [(), ("checkpoint",), ("no_grad",)], ids=["none", "time", "design"]
)
def test_other_jobs_exit_0(ask, job, words):
    status, output = ask(job(*words))
    assert (status, "may hit if you evaluate outside FP8 before saving" in output) == (0, True)


def test_an_upgrade_of_a_job_is_judged_where_it_ends(ask, job):
    model = job("make_graphed_callables", "microbatches", "fresh_gradients", te="2.12.0+nv25.4_1")
    assert (ask(model)[0], ask(model, "--to=2.21.0")[0]) == (1, 0)
    assert ids(ask, model, "--to=2.21.0", key="change")[FIXED_IN_2_19] == "fixed"


def test_a_script_needs_nothing(ask):
    status, script = ask("--repro", OVERWRITES)
    assert (status, "backward_dw()" in script, "te_conformance" in script) == (0, True, False)


def test_a_sites_file(ask, tmp_path):
    (tmp_path / "site.toml").write_text('version = 1\n[[issue]]\ncheck = "x"\nreason = "ours"')
    assert "\nnot stated      ours\n" in ask(f"--known-issues={tmp_path}/site.toml")[1]


def test_a_check_without_te_says_why(tmp_path):
    (tmp_path / "hide.py").write_text("import sys; sys.modules['transformer_engine'] = None")
    done = command(tmp_path, "known-issues", "--check", "-p", "hide")
    assert (done.status, "Transformer Engine is not installed" in done.output) == (2, True)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ("--te=latest", "'latest' is not a version"),
        ("--known-issues=absent", "absent: No such"),
        ("--model=absent", "absent: No such"),
        ("--te=all --to=2.21", "--to compares two releases"),
        ("--check --te=2.12", "--check takes no --te"),
        ("--search=", "needs some text"),
        ("delayed-wgrad-overwrite", f"did you mean {OVERWRITES}?"),
        ("--accept-issue=typo", "there is no known issue 'typo'"),
    ],
)
def test_bad_input(ask, options, error):
    status, output = ask(*options.split())
    assert (status, error in output) == (2, True)

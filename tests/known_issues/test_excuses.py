"""An issue's script decides whether it is here. Its range says only what that means."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from support import python
from te_conformance.known_issues import running
from te_conformance.known_issues.excuses import Excuses
from te_conformance.known_issues.running import Scripts, Verdict
from te_conformance.known_issues.stacks import Stack, fixed_in
from te_conformance.store.known_issues import Issue, Match


def issue(**fields):
    fields = {"id": "bug", "te": ">=2.10,<2.19", "script": Path("bug.py")} | fields
    return Issue(title="it is wrong", match=[Match(check="*")], **fields)


def excuses(te, state, *issues, ran=None):
    def run(script, expected):
        (ran if ran is not None else []).append(script.stem)
        return Verdict(state, "got 2")

    return Excuses(issues, Stack(te), SimpleNamespace(run=run))


@pytest.mark.parametrize(
    ("te", "state", "is_excused", "remark"),
    [
        ("2.12.0", "shows", True, None),
        ("2.12.0+fork", "gone", False, "It is not bug"),
        ("2.12.0", "broke", True, None),
        ("2.9.0+backport", "shows", True, None),
        ("2.9.0", "broke", False, None),
        ("2.19.0.dev0+abc", "shows", True, None),
        ("2.19.0.dev0+abc", "gone", False, None),
        ("2.19.0", "gone", False, None),
        ("2.19.0", "shows", False, "A regression: TE 2.19 fixed bug"),
        ("3.1.0", "shows", False, "A regression"),
    ],
)
def test_who_decides(te, state, is_excused, remark):
    here = excuses(te, state, issue())
    assert bool(here.present_among(here.issues)) == is_excused
    remarks = here.remarks(here.issues)
    assert remarks[0].startswith(remark) if remark else remarks == []


@pytest.mark.parametrize("fields", [{"fatal": True}, {"race": True}, {"script": None}])
@pytest.mark.parametrize(("te", "is_excused"), [("2.18.0", True), ("2.19.0.dev0", False)])
def test_some_go_by_their_range(fields, te, is_excused):
    here = excuses(te, "gone", issue(**fields), ran=(ran := []))
    assert (bool(here.present_among(here.issues)), ran) == (is_excused, [])


@pytest.mark.parametrize(("evidence", "is_excused"), [("kernels", True), ("gpu", False)])
def test_a_script_that_never_showed_its_bug_cannot_rule_it_out(evidence, is_excused):
    here = excuses("2.12.0", "gone", issue(only_on_gpu=True, evidence=evidence))
    assert bool(here.present_among(here.issues)) == is_excused


def test_the_worker_starts_no_cuda_that_would_stop_a_script_from_forking(tmp_path):
    code = "import torch; torch.cuda.is_available = torch.cuda._lazy_init = None\n"
    done = python(tmp_path, "-c", f"{code}import {running.WORKER}")
    assert done.status == 0, done.output


def test_a_fixed_issue_is_not_tried_where_a_listed_one_explains_the_failure():
    old = issue(id="old", te="<2.5", script=Path("old.py"))
    here = excuses("2.12.0", "shows", old, issue(), ran=(ran := []))
    assert [[i.id for i in here.present_among(here.issues)] for _ in "12"] == [["bug"]] * 2
    assert ran == ["bug"]


def test_one_script_that_hangs_spares_the_others_the_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "TIMEOUT_SECONDS", 0.01)
    (tmp_path / "bug.py").write_text("import time; time.sleep(600)")
    scripts = Scripts("cpu")
    said = [scripts.run(tmp_path / "bug.py", True).said for _ in range(2)]
    assert said == ["it did not end in 0.01 s", "an earlier script did not end in 0.01 s"]


@pytest.mark.parametrize(
    ("affected", "te", "fix"),
    [
        (">=2.8,<2.10", None, "2.10"),
        ("<=2.14", None, "2.15"),
        ("<2.14.1", "2.14.0", "2.14.1"),
        ("==2.8.*", None, "2.9"),
        ("!=2.9.*", "2.8.0", "2.9"),
        ("!=2.9.*", None, None),
        (">2.30", None, None),
    ],
)
def test_the_release_that_fixes_it(affected, te, fix):
    assert fixed_in(affected, te) == fix

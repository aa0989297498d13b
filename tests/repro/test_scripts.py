"""Reproducers as users get them. `ci/repros` runs those that need TE."""

import ast
import re
import sys

import pytest

from support import python, run_pytest
from te_conformance.cli import main
from te_conformance.repro import rows, sources
from te_conformance.repro.script import NoScript, Script
from te_conformance.spec.grid import Row
from te_conformance.store import results

ONE_PERCENT_OFF = """
import torch
scaled_mm = torch._scaled_mm
torch._scaled_mm = lambda *args, **options: scaled_mm(*args, **options) * 1.01
"""


def imported(text):
    nodes = list(ast.walk(ast.parse(text)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def test_a_failed_run_leaves_a_script_that_exits_1_while_the_fault_is_there(tmp_path):
    report = tmp_path / "report"
    linear = "test_fp8_linear and torch-Linear-smallest"
    chosen = ("-k", f"({linear}) or (soak and not blocks and not unq)", "--soak=1s")
    run = run_pytest(tmp_path, "-mfp8", *chosen, f"--report={report}", plugin=ONE_PERCENT_OFF)
    assert run.count("failures") > 2, run.output
    (path,) = report.glob("repro/*.py")
    assert imported(path.read_text()) == {"torch"}
    for page in ("summary.md", "report.html"):
        assert f"repro/{path.name}" in (report / page).read_text()
    (soak,) = (check for check in results.load(report).checks if check.name == "test_soak")
    assert "minutes of load" in soak.no_reproducer

    assert python(tmp_path, path).status == 0
    faulty = python(tmp_path, "-c", f"import planted, runpy; runpy.run_path({str(path)!r})")
    assert faulty.status == 1
    assert re.search(r"^  expected .+\n  got .+", faulty.printed, re.MULTILINE)

    assert run_pytest(tmp_path, "-k", "torch-Linear-smallest", f"--report={report}").status == 0
    assert not list(report.glob("repro/*"))


def test_a_rows_script_holds_its_own_uses_and_no_others():
    code = rows.script(Row.parse("Linear-delayed-checkpoint")).code
    assert imported(code) == {"torch", "transformer_engine"}
    assert ("te.checkpoint" in code, "load_state_dict" in code) == (True, False)


def test_a_row_whose_use_needs_the_suite_says_so():
    with pytest.raises(NoScript, match="write_whole"):
        rows.script(Row.parse("Linear-current-cast_master_weights_to_fp8"))


@pytest.mark.parametrize(
    "text", ["a\nimport os", "a\rimport os", "a\0\x0c\u2028b", "coding: rot13"]
)
def test_a_failures_text_stays_a_comment(text):
    commented = Script("x = 1").with_comment([text]).encode()
    assert ast.dump(ast.parse(commented)) == ast.dump(ast.parse("x = 1"))


@pytest.mark.parametrize(
    ("example", "wanted"),
    [
        ("Linear-delayed-resume", "load_state_dict"),
        ("Linear-delayed-bias:False", "--row=Linear-delayed-bias:False --report=bug"),
        ("test_x[te-$(y)]", "-k 'test_x[te-$(y)]' --report=bug"),
    ],
)
def test_a_sites_issue_gets_a_script_or_the_command_for_one(tmp_path, capsys, example, wanted):
    entry = f'id = "ours"\ntitle = "x"\nexample = "{example}"\nmatch = [{{check = "*"}}]'
    (tmp_path / "site.toml").write_text(f"version = 2\n[[issue]]\n{entry}")
    assert main(["known-issues", f"--known-issues={tmp_path}/site.toml", "--repro", "ours"]) == 0
    assert wanted in capsys.readouterr().out


def test_an_unknown_id_gets_the_nearest(capsys):
    assert main(["known-issues", "--repro", "delayed-wgrad-overwrite"]) == 2
    assert "did you mean delayed-wgrad-overwrites?" in capsys.readouterr().err


def test_what_a_script_does_not_use_is_dropped():
    text = "import os\nimport sys\nA = 1\nB: int = 2\ndef idle(): return os, A, idle\nprint(sys, B)"
    assert sources.shortened(text) == "import sys\nB = 2\nprint(sys, B)"

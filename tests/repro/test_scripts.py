"""Reproducers as users get them. `ci/repros` runs those that need TE."""

import ast
import re
import sys

import pytest

from support import ROOT, command, python, run_pytest
from te_conformance.cli import main
from te_conformance.repro.scripts import TEMPLATES, FailedCheck, NoScript, script
from te_conformance.repro.sources import Quoter, pruned
from te_conformance.spec.grid import Row
from te_conformance.store import results

ONE_PERCENT_OFF = """
import torch
scaled_mm = torch._scaled_mm
torch._scaled_mm = lambda *args, **options: scaled_mm(*args, **options) * 1.01
"""
ROW = FailedCheck("test_grid", {"row": Row.parse("Linear-delayed-microbatches+checkpoint+resume")})


def imported(text):
    nodes = list(ast.walk(ast.parse(text)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def test_a_failed_run_leaves_a_script_that_exits_1_while_the_fault_is_there(tmp_path):
    report = tmp_path / "report"
    chosen = (
        "-k",
        "(test_fp8_linear and torch-Linear-smallest) or (soak and not blocks and not unq)",
    )
    run = run_pytest(tmp_path, "-mfp8", *chosen, f"--report={report}", plugin=ONE_PERCENT_OFF)
    assert run.count("failures") > 2, run.output
    (path,) = (report / "repro").iterdir()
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


def test_a_failed_row_gives_the_script_of_its_shrunk_options():
    failure = "output: got 2\nfewest options that fail: --row=Linear-delayed-checkpoint"
    whole = script(ROW, [])
    shrunk = script(FailedCheck("test_cuda_graphs_equal_eager", {}, failure=failure), [])
    assert imported(whole) == imported(shrunk) == {"torch", "transformer_engine"}
    assert ("load_state_dict" in whole, "load_state_dict" in shrunk) == (True, False)
    assert "te.checkpoint(" in shrunk


@pytest.mark.parametrize(
    "text", ["a\nimport os", "a\rimport os", "a\0\x0c\u2028b", "coding: rot13"]
)
def test_a_failures_text_stays_a_comment(text):
    commented = script(ROW, [text]).encode()
    assert ast.dump(ast.parse(commented)) == ast.dump(ast.parse(script(ROW, [])))


def test_a_check_of_several_ranks_says_why_it_has_none():
    with pytest.raises(NoScript, match="several ranks"):
        script(FailedCheck("test_a_sharded_linear_equals_the_whole", {}), [])


def test_each_template_is_named_after_a_check():
    sources = (path.read_text() for path in (ROOT / "suite/te_conformance/checks").glob("*.py"))
    checks = set(re.findall(r"^def (test_\w+)", "\n".join(sources), re.MULTILINE))
    assert {path.stem for path in (TEMPLATES / "checks").iterdir()} - checks == set()


def test_a_sites_issue_gets_a_script_from_its_example(tmp_path):
    example = "test_any_ranks_groups_resume_an_optimizer[te-fp32]"
    entry = f'id = "ours"\ntitle = "x"\nexample = "{example}"\nmatch = [{{check = "{example}"}}]'
    (tmp_path / "site.toml").write_text(f"version = 2\n[[issue]]\n{entry}")
    run = command(tmp_path, "known-issues", "--known-issues=site.toml", "--repro", "ours")
    assert (run.status, imported(run.printed)) == (0, {"torch", "transformer_engine"})
    assert "FusedAdam" in run.printed


def test_an_unknown_id_gets_the_nearest(capsys):
    assert main(["known-issues", "--repro", "delayed-wgrad-overwrite"]) == 2
    assert "did you mean delayed-wgrad-overwrites?" in capsys.readouterr().err


def test_a_quoted_definition_comes_once_and_after_what_it_uses():
    quote = Quoter()
    text = quote("workloads.grid.blocks", "drawn_weight")
    assert text.index("def gaussian") < text.index("def drawn_weight")
    assert {"import torch", "import zlib"} <= quote.imports
    assert quote("workloads.grid.blocks", "gaussian") == ""


def test_what_a_script_does_not_use_is_dropped():
    text = "import os\nimport sys\nA = 1\nB = 2\ndef idle(): return os, A\nkept = sys, B"
    assert pruned(text) == "import sys\nB = 2\nkept = sys, B"

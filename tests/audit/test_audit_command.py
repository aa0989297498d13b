"""The command and the fixture, as a user meets them."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import support
from te_conformance import cli
from te_conformance.audit import Plan


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    def run(*args, returning=None):
        if returning:
            imports = "from audited import *\nimport itertools\n"
            (tmp_path / "mine.py").write_text(f"{imports}def job():\n    return {returning}\n")
        return cli.main(["audit", *args]), *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    return run


def test_prints_the_planted_layers_first(command):
    status, out, err = command("audited:planted", "--on=output", "--budget=3%")
    rows = out.splitlines()[1:7]
    assert status == 0
    assert {row.split()[0] for row in rows[:2]} == {"layers.1", "layers.4"}
    assert ["outliers" in row for row in rows] == [1, 1, 0, 0, 0, 0]
    assert [row.split()[0] for row in rows if "tiny gradient" in row] == ["layers.2"]
    assert "66.7% of the weight GEMMs' FLOPs ran in FP8" in out
    assert "FP8 is emulated" in out
    assert "watching, batch 2/2" in err


def test_shows_the_rules_beside_the_plan(command):
    _, out, _ = command("mine.py:job", "--on=output", returning="chain(), batches(), loss")
    _, loose, _ = command("mine.py:job", "--on=output", "--budget=0.2")
    for text, verdicts in [(out, ["passes", *["batches"] * 4]), (loose, ["passes"] * 5)]:
        rows = [row for row in text.splitlines() if row.startswith(("the plan", "all "))]
        assert [row.split()[-1] for row in rows] == verdicts


def test_fails_when_the_held_out_batches_break_the_budget(command):
    data = "[*batches(2), *(x * torch.tensor([1e6] + [1] * 63) for x in batches(2))]"
    model = "(m := chain(1), m[0].weight.data[:, 0].zero_())[0]"
    status, out, _ = command(
        "mine.py:job", "--on=output", "--budget=0.1", returning=f"{model}, {data}, loss"
    )
    assert status == 1
    assert "FAILED" in out


def test_the_report_keeps_names_as_text_and_an_edited_plan(command, tmp_path):
    name, folder = r"<script>$\x$", tmp_path / "report"
    model = f"(m := nn.Sequential(), m.add_module({name!r}, nn.Linear(64, 64)))[0]"
    folder.mkdir()
    (folder / "plan.json").write_text("my edits")
    returning = f"{model}, itertools.cycle(batches()), loss"
    assert command("mine.py:job", f"--report={folder}", returning=returning)[0] == 0
    page = (folder / "index.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert list(Plan.load(folder / "plan.json").layers) == [name]
    assert (folder / "plan.1.json").read_text() == "my edits"
    assert all((folder / f"{n}.png").read_bytes()[1:4] == b"PNG" for n in ("amax", "harm"))


@pytest.mark.parametrize(
    ("name", "returning", "message"),
    [
        ("audited", None, "neither package.module:function nor file.py:function"),
        ("no.such:job", None, "there is no module 'no.such'"),
        ("absent.py:job", None, "there is no file absent.py"),
        ("audited:absent", None, "audited has no function 'absent'"),
        ("mine.py:job", "chain(), loss", "must return (model, batches, loss), not (Sequential, f"),
        ("mine.py:job", "chain(), iter([]), loss", "gave no batches"),
        ("mine.py:job", "chain(), batches(1), loss", "gave one batch"),
        ("mine.py:job", "chain(), [*batches(3), batches()[0] * torch.nan], loss", "nan on batch 4"),
        ("mine.py:job", "1 / 0", "ZeroDivisionError"),
    ],
)
def test_bad_input_is_named(command, name, returning, message):
    status, out, err = command(name, returning=returning)
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize("option", ["--budget=0", "--budget=nan", "--budget=5", "--batches=1"])
def test_bad_options_are_refused(command, option, capsys):
    with pytest.raises(SystemExit):
        command("audited:planted", option)
    assert f"'{option.partition('=')[2]}' is no" in capsys.readouterr().err


def test_a_report_that_cannot_be_written_is_refused_at_once(command, tmp_path):
    (tmp_path / "file").touch()
    status, _, err = command("absent.py:job", "--report=file")
    assert status == 2
    assert "the report cannot go there" in err


def test_the_command_and_plan_files_load_without_torch(tmp_path):
    code = "import sys, te_conformance.cli.audit; sys.exit('torch' in sys.modules)"
    assert not subprocess.call([sys.executable, "-c", code], env=support.environment(tmp_path))


def test_the_fixture_in_a_users_own_tests_under_cudas_rules(tmp_path):
    tests = f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        from audited import *

        pytest_plugins = ["te_conformance.audit.fixture"]
        PRECISIONS = {{"0": "fp8_current", "2": "fp8_delayed"}}

        def test_holds(assert_plan_holds):
            plan_of(PRECISIONS).save("plan.json")
            assert_plan_holds(chain(), batches(rows=21), loss, "plan.json", target="torch")

        def test_over_budget(assert_plan_holds):
            assert_plan_holds(chain(), batches(), loss, plan_of(PRECISIONS, limit=1e-9))

        def test_not_in_fp8(assert_plan_holds):
            assert_plan_holds(chain(), batches(), loss, plan_of(PRECISIONS), as_is=True)
    """
    (tmp_path / "test_mine.py").write_text(textwrap.dedent(tests))
    arguments = support.pytest_arguments(tmp_path, "-pcuda_rules", cpu=False)
    output = support.python(tmp_path, *arguments).output
    assert "2 failed, 1 passed" in output
    assert "allowed at most 1e-09" in output
    assert "'0' (planned fp8_current)" in output

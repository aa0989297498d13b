"""Users' own checks get gating, a verdict, a report, known issues and `compare`."""

import shlex

import pytest
import torch

from support import ONE_CHECK, ROOT, command, python
from te_conformance import api
from te_conformance.cli import main
from te_conformance.judge.measure import Expectations
from te_conformance.store import results
from te_conformance.targets.scaled_mm import TorchTarget

EXAMPLE = ROOT / "examples/site_checks.py"
KERNEL = """
import pytest
from te_conformance.api import Measure

@pytest.mark.fp8
def test_our_kernel(target, expect, seed):
    expect(Measure("error", 0.5, "our kernel's documented bound", high=1.0))
"""
UNMARKED = KERNEL.replace("@pytest.mark.fp8", "")
NO_CHECK = "def test_theirs(): pass"
TARGET = TorchTarget(torch.device("cpu"))


@pytest.fixture
def run(tmp_path):
    def with_file(source, *args, name="my_checks.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
        return command(tmp_path, "run", "--cpu", *args)

    return with_file


def test_the_example_passes_and_fails_under_a_lower_limit(run, tmp_path, capsys):
    args = ("my_checks.py", "--target=torch")
    passing = run(EXAMPLE.read_text(), *args, "--report=before")
    assert (passing.status, "8 passed, 0 failed (8 custom)" in passing.output) == (0, True)

    (tmp_path / "known.toml").write_text("version = 1")
    lowered = EXAMPLE.read_text().replace("2 * 2**-8", "2**-12")
    failing = run(lowered, *args, "--report=after", "--known-issues=known.toml", "-pjson")
    assert (failing.status, "def test_" in failing.output) == (1, False)
    [failed] = [c for c in results.load(tmp_path / "after").checks if c.outcome == "failed"]
    assert [(m.subject, m.passed) for m in failed.measures] == [("relative error", False)]
    assert "allowed at most 0.00024414" in (tmp_path / "after/report.html").read_text()

    rerun = shlex.split(failed.rerun)
    assert {"--target=torch", "--known-issues=known.toml", "-pjson"} <= set(rerun)
    assert "0 passed, 1 failed" in command(tmp_path, *rerun[1:]).output

    assert main(["compare", str(tmp_path / "before"), str(tmp_path / "after")]) == 1
    assert "test_our_swiglu_kernel[torch]: passed -> failed" in capsys.readouterr().out


def test_checks_are_added_to_ours_even_from_a_folder_named_checks(run):
    selection = ("--target=torch", "-k", f"({ONE_CHECK[1]}) or our_kernel")
    done = run(KERNEL, "--checks", "checks", *selection, name="checks/test_site.py")
    assert (done.status, "(1 numerics, 1 custom)" in done.output) == (0, True), done.output


def test_a_file_that_drops_out_of_a_named_folder_is_mentioned(run, tmp_path):
    (tmp_path / "test_unmarked.py").write_text(UNMARKED.replace("our_kernel", "other"))
    done = run(KERNEL, "-m", "fp8", "-k", "our_kernel", "--checks=.", name="test_site.py")
    assert (done.status, "no check in test_unmarked.py is selected" in done.output) == (0, True)


def test_a_known_issue_covers_them(run, tmp_path):
    issue = 'version = 1\n[[issue]]\ncheck = "test_broken"\nreason = "our fork"'
    (tmp_path / "known.toml").write_text(issue)
    source = KERNEL + "def test_broken(target): assert False"
    done = run(source, "my_checks.py", "--target=torch", "--known-issues=known.toml")
    assert (done.status, "known issue (1): our fork" in done.output) == (0, True)


def test_one_that_kills_its_worker_is_not_blamed_on_the_card(run):
    done = run(
        "import os\ndef test_ours(target): os._exit(1)", "my_checks.py", "--target=torch", "-n1"
    )
    assert (done.status, "cuBLAS" in done.output) == (1, False), done.output
    assert "likely cause (1): what your check test_ours tests" in done.output


def test_they_are_gated(run, tmp_path):
    (tmp_path / "on_a100.py").write_text("import machines; machines.pretend('A100')")
    done = run(KERNEL, "my_checks.py", "-pon_a100", "--target=te")
    assert (done.status, "skipped (1): FP8 needs compute capability" in done.output) == (5, True)


@pytest.mark.parametrize(
    ("source", "args", "status", "message"),
    [
        (NO_CHECK, [".", "--require", "te", "--require", "gpu"], 4, "--require gpu: this run is"),
        (NO_CHECK, ["."], 5, "no check was found"),
        (NO_CHECK, ["--checks=test_site.py"], 4, "holds no check"),
        (KERNEL, [".", "--require=bf16", "--co"], 4, "this command runs none"),
        ("def test_soak(target): pass", ["--checks=."], 4, "two checks are named test_soak"),
        ("def test_a(target, expect): pass", ["."], 1, "never called `expect`"),
        (KERNEL.replace(", high=1.0", ""), ["."], 1, "'error' cannot fail"),
        (KERNEL + "def test_b(): pytest.exit('enough', 0)\n", ["."], 2, "INCOMPLETE"),
        ("def test_a(request): request.getfixturevalue('target')", ["."], 1, "as an argument"),
        (UNMARKED, ["-m", "fp8", "--checks=test_site.py"], 4, "test_site.py is selected; -m"),
        (KERNEL.replace("mark.fp8", "mark.full"), ["--checks=test_site.py"], 4, "for this level"),
    ],
    ids=range(11),
)
def test_a_run_that_shows_nothing_is_not_green(run, source, args, status, message):
    done = run(source, "--target=torch", *args, name="test_site.py")
    assert (done.status, message in done.output) == (status, True), done.output


def test_other_tests_with_a_target_of_their_own_are_left_alone(tmp_path):
    (tmp_path / "test_theirs.py").write_text("""
import pytest

@pytest.mark.parametrize("target", [1])
def test_parameter(target): assert target == 1

class TestFixture:
    @pytest.fixture
    def target(self): return 2
    def test_fixture(self, target): assert target == 2
""")
    args = ("-m", "pytest", "-p", "te_conformance.plugin", "--cpu", ".")
    done = python(tmp_path, *args)
    assert (done.status, "2 passed" in done.output, "verdict" in done.output) == (0, True, False)
    assert python(tmp_path, *args, "--benchmark-compare").status == 5


def test_compare_judges_the_module_that_build_makes():
    def build(weights):
        return TARGET.build(api.Linear(64, 64), weights | {"weight": weights["weight"] * 1.02})

    with pytest.raises(AssertionError, match="output, gain"):
        Expectations()(*api.compare(TARGET, api.Linear(64, 64), api.CURRENT, build=build))
    Expectations()(*api.compare(TARGET, api.Linear(64, 64), api.CURRENT))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: api.Recipe("mxfp4"), "unknown recipe 'mxfp4'"),
        (lambda: api.Precision(torch.bfloat16), "unknown dtype"),
        (lambda: api.compare(TARGET, api.Norm(64), api.BF16, sampled=True), "only a Linear"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_manual_names_the_whole_api():
    manual = (ROOT / "docs/your-checks.md").read_text()
    assert [name for name in api.__all__ if f"`{name}" not in manual] == []

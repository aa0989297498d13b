"""`te-conformance run`, and what a run says about itself."""

import re
from importlib import metadata

import pytest

from support import ONE_CHECK, ROOT, command, python, run_pytest


def test_run_ignores_the_folders_pytest_configuration(tmp_path):
    (tmp_path / "conftest.py").write_text("raise SystemExit('their conftest')")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --their-option")
    (tmp_path / "test_theirs.py").write_text("def test_fp8_linear(): assert False")
    (tmp_path / "kept").mkdir()
    run = command(tmp_path, "run", "--cpu", "--target", "torch", "--baselines", "kept", *ONE_CHECK)
    assert (run.status, "target torch: 1 passed" in run.output) == (0, True)


def test_run_takes_a_checks_path_and_writes_nothing_but_pytests_cache(tmp_path):
    path = "suite/te_conformance/checks/test_casts.py::test_any_value_casts_right_at_any_scale"
    run = command(tmp_path, "run", "--cpu", "--target=torch", path, HOME=str(tmp_path))
    assert (run.status, "2 passed" in run.output) == (0, True)
    assert {path.name for path in tmp_path.iterdir()} <= {".pytest_cache"}


def test_header_and_verdict(tmp_path):
    output = run_pytest(tmp_path, *ONE_CHECK).output
    for fact in ("seed 1234", "device: CPU", "compute capability", "driver", "CUDA", "TE none"):
        assert fact in output
    assert re.search(r"TF32=\w+, deterministic=off", output)
    assert "\nTransformer Engine: not tested" in output


def test_the_verdict_counts_the_work_of_xdist_workers(tmp_path):
    run = run_pytest(tmp_path, "-n2", "--target=torch", "-k", "Linear-smallest")
    assert (run.status, "target torch: 4 passed" in run.output) == (0, True)


def test_a_check_and_a_whole_file_both_run(tmp_path):
    one = "checks/test_casts.py::test_overflow_saturates_and_nan_stays_nan"
    run = command(tmp_path, "run", "--cpu", "--target=torch", one, "checks/test_mixed_precision.py")
    assert (run.status, "6 passed, 0 failed (4 state, 2 scaling)" in run.output) == (0, True)


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        ([], 0, "target torch: 1 passed"),
        (["-p", "pytest_benchmark.plugin"], 0, "target torch: 1 passed"),
        (["-p", "no:benchmark"], 4, "need the pytest plugin benchmark"),
    ],
)
def test_without_plugin_autoload(tmp_path, args, status, message):
    args = ("run", "--cpu", "--target=torch", *ONE_CHECK, *args)
    run = command(tmp_path, *args, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert (run.status, message in run.output) == (status, True), run.output


def test_the_command_loads_without_torch(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from te_conformance.cli import main; "
    assert python(tmp_path, "-c", code + "main(['--help'])").status == 0


def test_installing_adds_no_pytest_plugin():
    assert {e.group for e in metadata.distribution("te-conformance").entry_points} == {
        "console_scripts"
    }


def test_only_the_te_target_imports_te():
    imports = re.compile(r"""(^ *import |^ *from |import_module\(f?")transformer_engine""", re.M)
    sources = (ROOT / "suite").rglob("*.py")
    folders = {path.parent.name for path in sources if imports.search(path.read_text())}
    assert folders == {"te", "scripts"}  # Those of the known issues stand alone.

"""`--report`: what is written, and what is left when a run ends badly."""

import json
import os
import shutil
import subprocess

import pytest

from generated_reports import check, write
from support import ONE_CHECK, ROOT, run_pytest
from te_conformance.cli import main
from te_conformance.report.causes import cause_of
from te_conformance.store import report_folder, results

TWO_CHECKS = ("--target=torch", "-k", "test_fp8_linear and Linear-smallest")
SECOND = (
    "test_fp8_linear_multiplies_the_operands_of_its_recipe"
    "[torch-Linear-smallest-bf16_current_hybrid]"
)
VERSION_1 = ROOT / "tests/data/results-1.json"


def in_the_second_check(action):
    """The first check makes six calls."""
    return f"""
import ctypes, itertools, os, signal, torch
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
calls, scaled_mm = itertools.count(1), torch._scaled_mm
def planted(*args, **options):
    result = scaled_mm(*args, **options)
    if next(calls) == 7:
        {action}
    return result
torch._scaled_mm = planted
"""


@pytest.mark.parametrize(
    "action",
    [
        "os.kill(os.getpid(), signal.SIGINT)",
        "os.kill(os.getpid(), signal.SIGTERM)",
        "os.kill(os.getpid(), signal.SIGKILL)",
        "ctypes.string_at(0)",
        "ctypes.PyDLL(None).sleep(600)",  # It holds the GIL, so no Python handler can run.
    ],
    ids=["Ctrl-C", "SIGTERM", "SIGKILL", "segfault", "hang"],
)
def test_a_run_that_ends_badly_names_its_check(tmp_path, action):
    args = (*TWO_CHECKS, f"--report={tmp_path}", "--deadline=8s")
    assert run_pytest(tmp_path, *args, plugin=in_the_second_check(action)).status != 0
    left = results.load(tmp_path)
    assert (left.ending.status, left.ending.running) == ("incomplete", [SECOND])
    assert [check.outcome for check in left.checks] == ["passed"]
    for page in ("summary.md", "report.html"):
        assert "INCOMPLETE" in (tmp_path / page).read_text()
        assert SECOND in (tmp_path / page).read_text()


def test_a_failure_that_does_not_repeat_stays_red_and_points_at_the_card(tmp_path):
    plugin = in_the_second_check("result[0, 0] = 99")
    run = run_pytest(tmp_path, *TWO_CHECKS, f"--report={tmp_path}", plugin=plugin)
    assert (run.status, "likely cause (1): the card" in run.output) == (1, True)
    failed = results.load(tmp_path).checks[1]
    assert (failed.outcome, failed.repeated, failed.measures[0].passed) == ("failed", False, False)
    assert "row 0, column 0: 99 should be" in (tmp_path / "summary.md").read_text()


def test_a_fatal_cuda_error_stops_the_run(tmp_path):
    plugin = """
import machines, torch
from te_conformance.machine import detection
machines.pretend("TE absent")
def sticky(*args, **options):
    raise RuntimeError("CUDA error: unspecified launch failure")
torch._scaled_mm = detection._launch_a_kernel = sticky
"""
    run = run_pytest(tmp_path, *TWO_CHECKS, plugin=plugin)
    assert (run.status, run.count("tests"), run.count("failures")) == (2, 1, 1)
    assert "INCOMPLETE on NVIDIA H100" in run.output


def test_an_unwritable_folder_is_refused_before_the_run(tmp_path):
    (tmp_path / "file").touch()
    run = run_pytest(tmp_path, *ONE_CHECK, f"--report={tmp_path}/file/report")
    assert (run.status, "cannot write the report" in run.output, "passed" in run.output) == (
        4,
        True,
        False,
    )


@pytest.mark.parametrize(
    "refused",
    ["--require=gpu", "--level=nightly", "--known-issues=missing", "--baselines=missing", "--typo"],
)
def test_a_refused_run_leaves_no_old_report(tmp_path, refused):
    folder = write(tmp_path / "report", [check("test_a")])
    (folder / "summary.md").write_text("PASSED")
    assert run_pytest(tmp_path, refused, f"--report={folder}").status == 4
    assert not any((folder / name).exists() for name in report_folder.FILES)


def test_nor_does_a_run_that_cannot_import_torch(tmp_path):
    folder = write(tmp_path / "report", [check("test_a")])
    broken = "sys.modules['torch'] = None"
    assert run_pytest(tmp_path, f"--report={folder}", plugin=broken).status != 0
    assert not (folder / "results.json").exists()


def test_a_second_run_keeps_out_of_a_folder_in_use(tmp_path):
    lock = report_folder.claim(tmp_path)
    (tmp_path / "results.json").write_text("the first run's")
    run = run_pytest(tmp_path, *ONE_CHECK, f"--report={tmp_path}")
    lock.release()
    assert (run.status, "another run is writing to" in run.output) == (4, True)
    assert (tmp_path / "results.json").read_text() == "the first run's"


FILES_UP_TO = """
import resource
before = resource.getrlimit(resource.RLIMIT_FSIZE)
def pytest_collection_finish():
    resource.setrlimit(resource.RLIMIT_FSIZE, ({}, before[1]))
def pytest_unconfigure():
    resource.setrlimit(resource.RLIMIT_FSIZE, before)
"""


@pytest.mark.parametrize("room", [4000, 20000], ids=["during_the_run", "for_the_pages"])
def test_a_full_disk_stops_the_run_with_a_message_and_a_valid_record(tmp_path, room):
    args = ("--target=torch", "-k", "test_fp8_linear and Linear-plain", f"--report={tmp_path}")
    run = run_pytest(tmp_path, *args, "--junitxml=/dev/null", plugin=FILES_UP_TO.format(room))
    assert (run.status, "stopped: cannot write the report" in run.output) == (2, True), run.output
    assert "Traceback" not in run.output
    left = results.load(tmp_path)
    assert (left.ending.status, bool(left.checks)) == ("incomplete", True)


def test_a_retry_does_not_turn_an_intermittent_failure_green(tmp_path):
    plugin = in_the_second_check("result[0, 0] = 99")
    run = run_pytest(tmp_path, *TWO_CHECKS, "--reruns=2", f"--report={tmp_path}", plugin=plugin)
    assert (run.status, run.count("failures")) == (1, 1)
    assert "likely cause (1): the card" in run.output
    assert [check.outcome for check in results.load(tmp_path).checks] == ["passed", "failed"]


@pytest.mark.parametrize(
    ("torch", "cause"),
    [("passed", "Transformer Engine"), ("failed", "cuBLAS"), ("skipped", "unknown")],
)
def test_causes(torch, cause):
    checks = [check("test_a", "failed"), check("test_a", torch, "torch")]
    assert cause_of(checks[0], checks).likely.startswith(cause)


def test_an_emulated_pass_does_not_put_the_blame_on_te():
    checks = [check("test_a", "failed"), check("test_a", "passed", "torch", emulated=["mxfp8"])]
    assert cause_of(checks[0], checks).likely.startswith("unknown")


def test_a_report_of_the_first_release_compares_cleanly_with_a_new_one(tmp_path, capsys):
    old = results.load(VERSION_1)
    same = " or ".join(check.key for check in old.checks)
    run = run_pytest(tmp_path, "-k", same, "--soak=0.2s", f"--report={tmp_path}")
    assert run.status == 0, run.output
    assert {c.key for c in results.load(tmp_path).checks} == {c.key for c in old.checks}
    main(["compare", str(VERSION_1), str(tmp_path)])
    assert "test_" not in capsys.readouterr().out.partition("Regressions")[2]


def test_version_1_opens_whole():
    loaded = results.load(VERSION_1).model_dump(mode="json", exclude_unset=True)
    assert loaded == json.loads(VERSION_1.read_text())


@pytest.fixture
def hostile(tmp_path):
    """A real run's results, with markup wherever a user's text can be."""
    markup = "<script>document.title='ran'</script> ``` $\\frac$"
    checks = [*results.load(VERSION_1).checks, check(markup, "failed", markup, message=markup)]
    assert main(["report", str(write(tmp_path / "report", checks, "failed", device=markup))]) == 0
    return tmp_path / "report"


def test_markup_cannot_close_the_summarys_code_blocks(hostile):
    assert "````text\n<script>" in (hostile / "summary.md").read_text()


def test_in_a_browser_the_page_needs_no_other_file_and_runs_no_markup(hostile, tmp_path):
    browser = shutil.which("chromium") or pytest.skip("chromium is not installed")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags = ["--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={tmp_path}/profile"]
    flags += [*quiet, *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, *flags, "--dump-dom", (hostile / "report.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>te-conformance: failed on &lt;script&gt;" in page
    assert "<script" not in page
    assert page.count("src=") == page.count('src="data:image/svg+xml') == 5


def test_a_retry_does_not_hide_a_crashed_worker(tmp_path):
    once = f"""
import os, pathlib
def pytest_runtest_call():
    if not (crashed := pathlib.Path({str(tmp_path / "crashed")!r})).exists():
        crashed.touch()
        os._exit(1)
"""
    run = run_pytest(tmp_path, *ONE_CHECK, "--target=torch", "-n1", "--reruns=1", plugin=once)
    assert (run.status, "0 passed, 1 failed (1 crash)" in run.output) == (1, True), run.output

"""The terminal summary fits a screen."""

from generated_reports import check, timing
from support import run_pytest
from te_conformance.report import terminal, timings
from te_conformance.timing.catalogue import CATALOGUE

ONE_PERCENT_OFF = """
import torch
scaled_mm = torch._scaled_mm
torch._scaled_mm = lambda *args, **options: scaled_mm(*args, **options) * 1.01
"""


def test_a_broken_gemm_is_shown_once_and_without_a_traceback(tmp_path):
    selection = ("-m", "fp8", "-k", "torch-Linear-")
    run = run_pytest(tmp_path, *selection, plugin=ONE_PERCENT_OFF, COLUMNS="100")
    failures = run.count("failures")
    assert (run.status, failures > 20, run.output.count("Rerun: ")) == (1, True, 1)
    assert f"{failures - 1} more failed for the same likely cause" in run.output
    assert f"{failures} failed, " in run.summary[-1]
    assert "test_numerics.py:" not in run.output
    assert len(run.summary) < 50
    ours = [line for line in run.summary if "generated xml file" not in line]
    assert [line for line in ours if len(line) > 100 and "Rerun" not in line] == []


def test_an_exception_keeps_its_traceback(tmp_path):
    raising = "import torch; torch._scaled_mm = lambda *args, **options: 1 / 0"
    run = run_pytest(tmp_path, "-m", "quantized", "-k", "Linear-smallest", plugin=raising)
    assert (run.output.count("E   ZeroDivisionError"), "linear.py:" in run.output) == (1, True)


def test_exceptions_are_not_hidden_behind_missed_limits():
    messages = ["output: got 2", "gain: got 3", "RuntimeError: CUDA", "torch.OutOfMemoryError: x"]
    checks = [check(f"test_{i}", "failed", message=text) for i, text in enumerate(messages)]
    assert [len(group) for group in terminal.failure_groups(checks)] == [2, 1, 1]


def test_every_timing_of_a_gpu_fits_one_table():
    results = [
        timing(e.workload.name, 12.345, str(e.workload.precision)).model_copy(
            update={"verdict": "inconclusive"}
        )
        for e in CATALOGUE
        if e.device == "cuda"
    ]
    lines = timings.summary(results)
    assert len(lines) <= 13
    assert max(map(len, lines)) <= terminal.WIDTH
    assert any(line.startswith("step_standard") for line in lines)


def test_a_long_verdict_folds_known_faults_first():
    verdict = [
        "PASSED",
        *(f"known issue (2): {n}" for n in range(9)),
        "skipped (1): a",
        "skipped (1): b",
    ]
    assert terminal.fitted(verdict, 12) == verdict
    assert terminal.fitted(verdict, 5) == [
        "PASSED",
        "known issue (18): 9 reasons; -v lists them",
        *verdict[-2:],
    ]


def test_a_long_verdict_drops_repeated_notes_and_no_replayed_case():
    targets = ["target te: 1 passed", "  accumulator: a", "target torch: 1 passed"]
    replay = ["replay of old: does not load 2", "  does not load: a", "  does not load: b"]
    assert terminal.fitted([*targets, "  accumulator: b", *replay], 1) == targets + replay

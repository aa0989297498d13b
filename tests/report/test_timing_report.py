"""What the summary says about FP8 against BF16."""

import pytest

from generated_reports import timing
from te_conformance.report import timings


def result(workload, precision, ms, host_bound=False):
    return timing(workload, ms, precision, host_bound)


@pytest.mark.parametrize(
    ("fp8_ms", "finding"),
    [
        ([2, 0.9, 0.5], "from M = K = N = 1024; at 512 it is bound by the host"),
        ([0.9, 1.1, 0.5], "from M = K = N = 2048"),
        ([2, 2, 2], "does not beat BF16 at M = K = N = 2048"),
    ],
)
def test_break_even(fp8_ms, finding):
    results = [
        timing
        for side, ms in zip((512, 1024, 2048), fp8_ms, strict=True)
        for timing in (
            result(f"sweep_{side}", "bf16", 1),
            result(f"sweep_{side}", "fp8", ms, side == 512),
        )
    ]
    assert finding in timings.findings(results)[0]


def test_speed_ups():
    results = [result("a", "bf16", 3), result("a", "fp8", 2), result("a_unfused", "fp8", 5)]
    assert "1.50x speed" in timings.table(results)[2]
    assert timings.findings(results) == ["te: speed of fused over unfused: a-fp8 2.50x"]

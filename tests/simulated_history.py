"""Made-up histories of nights, put before `compare`. docs/calibration.md has its figures.

    python tests/simulated_history.py rates [SEED]     # false alarms, and how soon changes show
    python tests/simulated_history.py cost [REPORT]    # CPU time and memory of 30 and 300 nights

Given a real report, each night carries its checks too; otherwise 1,300 made-up ones.
"""

import json
import math
import os
import random
import subprocess
import sys
import tempfile
from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np

from generated_reports import check, timed, write
from te_conformance.store import results
from te_conformance.timing import series
from te_conformance.timing.verdict import GPU_BOUND, WHOLE_STEP

FIRST_NIGHT = datetime(2026, 1, 1, 2, 17, tzinfo=timezone.utc)
KERNELS, STEPS = 118, 12  # A full run on two targets.
DRIFT = math.log(1.005)

# How far a night is off, in logs. The steps' two are those of simulated_timings.py.
SPREADS = {
    "1%": lambda rng, shape: rng.normal(0, 0.01, shape),
    "either way": lambda rng, shape: (
        rng.normal(0, 0.007, shape) + (rng.random(shape) < 0.17) * rng.normal(0, 0.044, shape)
    ),
    "only slower": lambda rng, shape: (
        rng.normal(0, 0.008, shape) + (rng.random(shape) < 0.1) * rng.uniform(0, 0.1, shape)
    ),
}


def slower(logs, step):
    """The verdict on each timing in the last night. The axes are history, timing and night."""
    as_steps = np.array([step or series.has_odd_nights(np.diff(each)) for each in logs])
    found = np.empty(logs.shape[:2], bool)
    for chosen, noise in ((as_steps, WHOLE_STEP), (~as_steps, GPU_BOUND)):
        found[chosen] = series.rises(logs[chosen], noise, error=0)
    return found


def alarms(rng, spread, step, timings, histories=100, nights=60):
    """For each healthy history, whether any timing is called slower on any of its nights."""
    logs = SPREADS[spread](rng, (histories, timings, nights))
    return np.any([slower(logs[..., :n], step).any(1) for n in range(2, nights + 1)], axis=0)


def caught(rng, spread, step, change, histories=100):
    """In how many histories the first of 12 timings is called slower in the last night."""
    logs = SPREADS[spread](rng, (histories, STEPS, len(change)))
    logs[:, 0] += change
    return int(slower(logs, step)[:, 0].sum())


def jump(ratio, nights):
    return np.log([1] * 30 + [ratio] * nights)


def rates(seed):
    rng = np.random.default_rng(seed)
    print(f"Of 100 healthy histories of {KERNELS + STEPS} timings, judged on each of 60 nights:")
    kernels = alarms(rng, "1%", False, KERNELS)
    for spread in ("either way", "only slower"):
        steps = alarms(rng, spread, True, STEPS)
        print(f"  steps {spread}, kernels 1%: {(steps | kernels).sum()} raise an alarm")
        alike = steps | alarms(rng, spread, False, KERNELS)
        print(f"  steps and kernels {spread}: {alike.sum()} raise an alarm", flush=True)
    changes = {"0.5% a night, on night 30": DRIFT * np.arange(30)} | {
        f"{ratio - 1:.0%} after 30 nights, on its night {nights}": jump(ratio, nights)
        for ratio, nights in [(1.3, 1), (1.2, 2), (1.1, 1), (1.1, 9), (1.05, 5)]
    }
    cases = [("1%", False), *((s, step) for step in (True, False) for s in list(SPREADS)[1:])]
    print("Of 100, caught in:", [f"{'step' if step else 'kernel'} {s}" for s, step in cases])
    for name, change in changes.items():
        print(f"  {name}: {[caught(rng, *case, change) for case in cases]}")


def write_nights(root, nights, ballast):
    """Each has 130 timings of 30 samples, and every 50th a new TE."""
    names = [f"gemm{i}" for i in range(KERNELS)] + [f"step_{i}" for i in range(STEPS)]
    first = write(root / "template", [*(timed(name, 1) for name in names), *ballast])
    report, rng = json.loads((first / results.FILE).read_text()), random.Random(0)
    for night in range(nights):
        report["setting"]["started"] = (FIRST_NIGHT + timedelta(days=night)).isoformat()
        report["setting"]["stack"]["TE"] = f"2.{night // 50}"
        for each in report["checks"][: len(names)]:
            [run] = each["evidence"]["timings"][0]["entry"]["runs"]
            run["median_ms"] = ms = round(rng.gauss(1, 0.01), 4)
            run["samples_ms"] = [round(ms + (i - 15) / 2000, 4) for i in range(30)]
        path = root / f"night-{night + 1}.json"
        path.write_text(json.dumps(report))
        yield path


def made_up_checks(number):
    measure = results.Measured(subject="gain", got=1, allowed="0.99 to 1.01", used=0.1, passed=True)
    return [check("test_a", parameters=f"row{i}", measures=[measure] * 3) for i in range(number)]


def cost(report):
    real = results.load(Path(report)).checks if report else None
    with tempfile.TemporaryDirectory() as folder:
        paths = list(write_nights(Path(folder), 300, real or made_up_checks(1300)))
        print(f"Each report has {paths[0].stat().st_size / 1e6:.2f} MB.")
        for nights in (30, 300):
            command = [sys.executable, "-m", "te_conformance", "compare", *paths[:nights]]
            child = subprocess.Popen([*command, f"--html={folder}/page"], stdout=subprocess.DEVNULL)
            _, status, used = os.wait4(child.pid, 0)
            seconds, megabytes = used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6
            status = os.waitstatus_to_exitcode(status)
            print(
                f"{nights} nights: {seconds:.1f} CPU seconds, {megabytes:.0f} MB, status {status}"
            )


if __name__ == "__main__":
    what, value = [*sys.argv[1:], None][:2]
    rates(int(value or 0)) if what == "rates" else cost(value)

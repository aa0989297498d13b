"""Large made-up fleets, for `fleet`'s error rates and its cost.

    python tests/generated_fleets.py rates
    python tests/generated_fleets.py cost DIR REPORT [GPUS]

`cost` gives each GPU the checks of a real REPORT, and timings of its own.
"""

import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from array import array
from dataclasses import replace
from pathlib import Path

import numpy as np

from generated_reports import timed, write
from te_conformance.nodes import fleet, summaries
from te_conformance.nodes.corruption import Register
from te_conformance.store import results


def slowness(rng, gpus, timings):
    """Logarithms of times, with the spreads that others have published for H100s.

    Cards of a node differ by 0.7% (SuperBench), and nodes are given as much. Megatron-LM's repeated
    runs have a robust deviation of 1.0% and an RMS of 1.9%. Each timing gets that whole spread, and
    each run a further 1.0% that all its timings share.
    """
    nodes = rng.normal(0, 0.007, -(-gpus // 8)).repeat(8)[:gpus]
    shared = nodes + rng.normal(0, 0.007, gpus) + rng.normal(0, 0.01, gpus)
    widths = rng.choice([0.008, 0.039], (gpus, timings), p=[0.8, 0.2])
    return shared[:, None] + rng.normal(0, widths)


def rates(fleets=100, gpus=1000, timings=40, slower=0.12, seed=0):
    """In how many healthy fleets nothing is found, and in how many the one slow card is."""
    rng, keys = np.random.default_rng(seed), tuple(f"timing {i}" for i in range(timings))
    with tempfile.TemporaryDirectory() as scratch:
        card = replace(summaries.read(write(Path(scratch, "gpu"), [])), timed=keys)
    cards = [
        replace(card, node=f"node{i // 8}", gpu=f"gpu{i % 8}", slowness=array("f", [0] * timings))
        for i in range(gpus)
    ]

    def named(table):
        for card, row in zip(cards, table.astype("f"), strict=True):
            card.slowness[:] = array("f", row.tobytes())
        return [(f.node, f.gpu) for f in fleet.examine(cards, [], Register())]

    quiet = caught = 0
    for _ in range(fleets):
        table = slowness(rng, gpus, timings)
        quiet += not named(table)
        table[1] += math.log1p(slower)
        caught += ("node0", "gpu1") in named(table)
    return quiet, caught


def cost(root, report, gpus=8000, timings=60):
    checks = [*results.load(report).checks, *(timed(f"gemm{i}", 7777) for i in range(timings))]
    with tempfile.TemporaryDirectory() as scratch:
        model = write(Path(scratch, "gpu"), checks, host="HOST", uuid="UUID") / results.FILE
        head, *parts = model.read_text().split('"median_ms":7777.0')
    for gpu, row in enumerate(np.exp(slowness(np.random.default_rng(0), gpus, timings))):
        folder = root / f"node{gpu // 8:04}" / f"{gpu:036}"
        folder.mkdir(parents=True)
        start = head.replace("HOST", folder.parent.name, 1).replace("UUID", folder.name, 1)
        rest = (f'"median_ms":{ms:.5g}{part}' for ms, part in zip(row, parts, strict=True))
        (folder / results.FILE).write_text(start + "".join(rest))
    started, peak = time.monotonic(), 0
    child = subprocess.Popen([sys.executable, "-m", "te_conformance", "fleet", root])
    while child.poll() is None:
        peak = max(peak, _resident(child.pid))
        time.sleep(0.05)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (
        f"{gpus} reports of {(folder / results.FILE).stat().st_size // 1000} kB on "
        f"{len(os.sched_getaffinity(0))} cores: {used.ru_utime + used.ru_stime:.1f} CPU-seconds, "
        f"{time.monotonic() - started:.1f} s, {peak / 1e6:.0f} MB in all its processes together"
    )


def _resident(pid):
    try:
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:  # It has just ended.
        return 0
    return pages * resource.getpagesize() + sum(map(_resident, children))


if __name__ == "__main__":
    if sys.argv[1] == "cost":
        print(cost(Path(sys.argv[2]), Path(sys.argv[3]), *map(int, sys.argv[4:])))
    else:
        print("of 100 fleets, {} have no finding and {} name the slow card".format(*rates()))

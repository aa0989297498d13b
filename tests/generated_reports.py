"""Made-up reports, for testing what reads many of them.

    python tests/generated_reports.py DIR NODES

writes a fleet with one bad card or node of each kind, and prints what `fleet` should name.
"""

import math
import random
import sys
from datetime import timedelta
from pathlib import Path

from te_conformance.store import results
from te_conformance.store.baselines import Conditions, Entry, Run
from te_conformance.store.results import Check, Ending, Evidence, Setting
from te_conformance.store.timings import TimingResult

STACK = {"driver": "1.0", "TE": "2.0"}


def timing(workload, ms, precision="fp8", host_bound=False, memory=2**30):
    entry = Entry(
        workload_version=1,
        conditions=Conditions(stack=STACK, flags={}, seed=1, host_cpu="A", power_limit_w=700),
        peak_memory_bytes=memory,
        runs=[Run.of([ms / 1000] * 3, 1e-6, "a")],
    )
    unknown = ["rate", "share_of_peak", "over_do_bench", "weight_bytes", "disturbance"]
    names = {"target": "te", "workload": workload, "precision": precision, "unit": ""}
    return TimingResult(
        entry=entry,
        spread=0,
        host_bound=host_bound,
        telemetry={},
        **names,
        **dict.fromkeys(unknown),
    )


def check(name, outcome="passed", target="te", parameters="", kind="state", **fields):
    return Check(
        name=name,
        target=target,
        parameters=parameters,
        kind=kind,
        outcome=outcome,
        seconds=0,
        **fields,
    )


def timed(name, ms, **options):
    return check(f"test_{name}", evidence=Evidence(timings=[timing(name, ms, **options)]))


def write(folder, checks, status="passed", **setting):
    folder.mkdir(parents=True)
    defaults = {"started": results.now(), "suite": "0", "host": "node", "uuid": None, "seed": 1}
    defaults |= {"device": "Made-up GPU", "model": "made-up", "simulated": False, "level": "quick"}
    writer = results.Writer(folder, Setting(**defaults | {"stack": STACK, "flags": {}} | setting))
    for each in checks:
        writer.add(each, Ending())
    writer.update(Ending(status=status, running=["test_soak[te]"] * (status == "incomplete")))
    writer.close()
    return folder


def fleet(root, nodes):
    """Cards differ by 1.5%, and each timing by a further 1%. Every tenth node is an older model."""
    rng, hosts = random.Random(0), [f"node{n:04}" for n in range(nodes)]
    planted = {
        ("slow", hosts[1], "gpu3"),
        ("slow", hosts[2], "gpu0"),
        ("failed", hosts[3], "gpu7"),
        ("incomplete", hosts[4], "gpu1"),
        ("bits", hosts[5], "gpu2"),
        ("damaged", hosts[6], "gpu4"),
        ("software", hosts[7], ""),
        ("stale", hosts[8], "gpu5"),
        ("missing", hosts[9], ""),
    }
    root.mkdir(parents=True, exist_ok=True)
    (root / "hosts").write_text("\n".join(hosts))
    for number, host in enumerate(hosts):
        for gpu in [f"gpu{index}" for index in range(8)] * (number != 9):
            kinds = {kind for kind, *place in planted if place in ([host, gpu], [host, ""])}
            old = number % 10 == 0
            level = (2 if old else 1) * math.exp(rng.gauss(0, 0.015))
            times = [level * math.exp(rng.gauss(0, 0.01)) for _ in range(8)]
            if "slow" in kinds:  # All over, or in one benchmark only.
                times = [t * 1.2 for t in times] if number == 1 else [times[0] * 1.5, *times[1:]]
            bits = Evidence(fingerprints=[f"{old} {'bits' in kinds}"])
            checks = [timed(f"gemm{i}", ms) for i, ms in enumerate(times)]
            checks += [check("test_bits", evidence=bits)]
            checks += [check("test_soak", "failed")] * ("failed" in kinds)
            folder = write(
                root / host / gpu,
                checks,
                status=next(iter(kinds & {"failed", "incomplete"}), "passed"),
                host=host,
                uuid=gpu,
                model="old" if old else "new",
                stack=STACK | {"driver": "0.9"} if "software" in kinds else STACK,
                started=results.now() - timedelta(days=3 * ("stale" in kinds)),
            )
            if "damaged" in kinds:
                (folder / results.FILE).write_text('{"format": "te-conf')
    return planted


if __name__ == "__main__":
    print(*sorted(fleet(Path(sys.argv[1]), int(sys.argv[2]))), sep="\n")

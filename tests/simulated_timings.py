"""Simulated timings, put before the real judge.

    python tests/simulated_timings.py [SEEDS]

prints the rates in docs/calibration.md. Each seed adds 1,000 trials to each figure.
"""

import math
import random
import sys
from statistics import median

from te_conformance.store.baselines import Conditions, Entry, Run
from te_conformance.timing import verdict as timing
from te_conformance.timing.catalogue import CATALOGUE
from te_conformance.timing.workloads import BlockStep, CoreAttention, GroupedGemm, TrainingStep

CONDITIONS = Conditions(stack={"TE": "2.5"}, flags={}, seed=1, host_cpu="A", power_limit_w=700)

# How far a process is off, in logs. Both are fitted to 41 pairs of Megatron-LM's steps on H100s.
# Differences of pairs do not show which way a disturbed run goes, so the judge must bear either.
STEP_SPREADS = {
    "either way": lambda rng: rng.gauss(0, 0.007) + (rng.random() < 0.17) * rng.gauss(0, 0.044),
    "only slower": lambda rng: rng.gauss(0, 0.008) + (rng.random() < 0.1) * rng.uniform(0, 0.1),
}
OTHERS_SPREAD = 0.01  # Assumed, not measured.

# Runs in the baseline, exclusive-process mode, and the slowdowns caught in a GEMM and in a step.
CLAIMS = [
    (5, False, 1.05, 1.10),
    (1, False, 1.09, 1.30),
    (5, True, 1.08, 1.30),
    (1, True, 1.10, 1.30),
]


def _rounds(rng):
    """Within a process: 1% with heavy tails, spikes, and a drift of up to 2%."""
    drift, samples = rng.uniform(-0.02, 0.02), []
    for index in range(30):
        student_t3 = rng.gauss(0, 1) / math.sqrt(rng.gammavariate(1.5, 2) / 3)
        spike = rng.uniform(1.2, 3) if rng.random() < 0.05 else 1
        samples.append(spike * math.exp(0.01 * student_t3 + drift * (index / 29 - 0.5)))
    return median(samples), samples


ROUNDS = [_rounds(random.Random(seed)) for seed in range(2000)]  # Drawn once, to save time.


def entry(*runs, version=1, **changed):
    conditions = CONDITIONS.model_copy(update=changed) if changed else CONDITIONS
    return Entry(workload_version=version, conditions=conditions, peak_memory_bytes=1, runs=runs)


def is_slower(rng, spread, slowdown, baseline_runs, exclusive):
    """`spread` names a step's, and is None for any other benchmark."""

    def process():
        return math.exp(STEP_SPREADS[spread](rng) if spread else rng.gauss(0, OTHERS_SPREAD))

    def run(level):
        middle, samples = rng.choice(ROUNDS)
        samples = [level * sample for sample in samples]
        return Run(median_ms=level * middle, host_ms=0.01, samples_ms=samples, card="a")

    baseline = entry(*(run(process()) for _ in range(baseline_runs)))
    here = slowdown * process()  # Measuring again in this process does not change its luck.
    afresh = None if exclusive else lambda: run(slowdown * process())
    now = entry(run(here))
    verdict = timing.judge(baseline, now, None, lambda: run(here), afresh, step=bool(spread))
    return verdict.word == "slower"


def steps_among_benchmarks(level):
    """For each benchmark of a run on an 80 GiB card, whether it is a step. Two targets run each."""
    return 2 * [
        isinstance(each.workload, TrainingStep)
        for each in CATALOGUE
        if each.device == "cuda" and each.gib[0] <= 80 < each.gib[1]
        if level == "full" or not each.full
        if not isinstance(each.workload, BlockStep | CoreAttention | GroupedGemm)
    ]


def caught(rng, trials, *case):
    return sum(is_slower(rng, *case) for _ in range(trials))


def alarms(rng, trials, level, *case):
    """Healthy runs with an alarm, for each spread of the steps."""
    steps, counts = steps_among_benchmarks(level), dict.fromkeys(STEP_SPREADS, 0)
    for _ in range(trials):
        others = caught(rng, steps.count(False), None, 1.0, *case)
        for spread in STEP_SPREADS:
            counts[spread] += bool(others + caught(rng, steps.count(True), spread, 1.0, *case))
    return counts


def main(seeds):
    for baseline_runs, exclusive, gemm, step in CLAIMS:
        case, rngs = (baseline_runs, exclusive), [random.Random(seed) for seed in range(seeds)]
        print(f"{baseline_runs} run(s) in the baseline" + ", exclusive-process mode" * exclusive)
        for spread, slowdown in [(None, gemm), *((spread, step) for spread in STEP_SPREADS)]:
            counts = [caught(rng, 1000, spread, slowdown, *case) for rng in rngs]
            print(f"  {slowdown - 1:.0%} caught in {spread or 'a GEMM'}: {counts}")
        found = [alarms(rng, 1000, "full", *case) for rng in rngs]
        for spread in STEP_SPREADS:
            print(f"  false alarms, {spread}: {[counts[spread] for counts in found]}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)

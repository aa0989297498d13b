"""The timing verdict, on simulated runs."""

import math
import random

import pytest

from te_conformance.judge import timing
from te_conformance.store.baselines import Conditions, Entry, Run
from te_conformance.workloads.catalogue import CATALOGUE

CONDITIONS = Conditions(stack={"TE": "2.5"}, flags={}, seed=1, host_cpu="A", power_limit_w=700)
BENCHMARKS_IN_A_RUN = 2 * sum(entry.device == "cuda" and not entry.full for entry in CATALOGUE)


def noisy_run(rng, slowdown=1.0):
    """1% between processes; within one, 1% with heavy tails, spikes, and a drift of up to 2%."""
    level, drift = slowdown * math.exp(rng.gauss(0, 0.01)), rng.uniform(-0.02, 0.02)
    samples = []
    for index in range(30):
        student_t3 = rng.gauss(0, 1) / math.sqrt(rng.gammavariate(1.5, 2) / 3)
        spike = rng.uniform(1.2, 3) if rng.random() < 0.05 else 1
        samples.append(
            0.001 * level * spike * math.exp(0.01 * student_t3 + drift * (index / 29 - 0.5))
        )
    return Run.of(samples, host=1e-5, card="a")


def steady(ms, host=1e-5, card="a"):
    return Run.of([ms / 1000] * 30, host, card)


def entry(*runs, version=1, **changed):
    conditions = CONDITIONS.model_copy(update=changed)
    return Entry(workload_version=version, conditions=conditions, peak_memory_bytes=1, runs=runs)


def simulated(rng, slowdown, baseline_runs):
    def measure():
        return noisy_run(rng, slowdown)

    baseline = entry(*(noisy_run(rng) for _ in range(baseline_runs)))
    return timing.judge(baseline, entry(measure()), None, measure, measure).word


@pytest.mark.parametrize(("slowdown", "baseline_runs"), [(1.05, 5), (1.09, 1)])
def test_a_slowdown_is_caught_in_95_of_100_runs(slowdown, baseline_runs):
    rng = random.Random(0)
    caught = [simulated(rng, slowdown, baseline_runs) for _ in range(1000)].count("slower")
    print(f"caught {caught} of 1000")
    assert caught >= 950


@pytest.mark.parametrize("baseline_runs", [5, 1])
def test_fewer_than_1_in_100_healthy_runs_raise_an_alarm(baseline_runs):
    rng = random.Random(1)
    alarms = sum(
        "slower" in [simulated(rng, 1.0, baseline_runs) for _ in range(BENCHMARKS_IN_A_RUN)]
        for _ in range(300)
    )
    print(f"{alarms} alarms in 300 runs of {BENCHMARKS_IN_A_RUN} benchmarks")
    assert alarms < 3


def verdict(now, later=None, baseline=None, disturbance=None, threshold=None):
    def measure():
        return later or now.runs[0]

    baseline = baseline or entry(*[steady(1)] * 5)
    return timing.judge(baseline, now, disturbance, measure, measure, threshold)


@pytest.mark.parametrize(
    ("ms", "word"), [(1, "same"), (1.02, "same"), (1.06, "slower"), (3, "slower"), (0.9, "faster")]
)
def test_words(ms, word):
    assert verdict(entry(steady(ms))).word == word


def test_a_slowdown_that_does_not_repeat_is_none():
    assert verdict(entry(steady(2)), later=steady(1)).word == "same"


def test_a_small_slowdown_must_show_in_fresh_processes_too():
    now, baseline = entry(steady(1.05)), entry(*[steady(1)] * 5)
    assert timing.judge(baseline, now, None, lambda: steady(1.05), lambda: steady(1)).word == "same"


def test_the_threshold_can_be_set():
    assert verdict(entry(steady(1.08)), threshold=0.1).word == "same"
    assert verdict(entry(steady(1.12)), threshold=0.1).word == "slower"


def test_another_card_of_the_model_gets_more_room():
    assert verdict(entry(steady(1.05, card="b"))).word == "inconclusive"
    assert verdict(entry(steady(1.1, card="b"))).word == "slower"


@pytest.mark.parametrize(
    ("now", "disturbance", "cause"),
    [
        (entry(steady(2)), "throttled", "throttled"),
        (entry(steady(2), power_limit_w=350), None, "350 W, and was 700 W"),
        (entry(steady(2, host=0.002), host_cpu="B"), None, "bound by the host"),
    ],
)
def test_inconclusive_names_its_cause(now, disturbance, cause):
    found = verdict(now, disturbance=disturbance)
    assert (found.word, cause in found.cause) == ("inconclusive", True)


def test_another_host_or_stack_is_still_compared():
    now = entry(steady(2), host_cpu="B", stack={"TE": "2.6"})
    assert verdict(now).word == "slower"
    assert timing.changed_stack(entry(steady(1)), now) == "TE 2.5 -> 2.6, host A -> B"


def test_a_changed_workload_has_no_baseline():
    assert verdict(entry(steady(2), version=2)).word == "no baseline"

"""The timing verdict, on simulated runs."""

import random
from statistics import median, quantiles

import pytest

import simulated_timings as simulated
from simulated_timings import STEP_SPREADS, entry
from te_conformance.store.baselines import Run
from te_conformance.timing import verdict as timing


@pytest.mark.parametrize("spread", STEP_SPREADS)
def test_simulated_steps_differ_as_megatrons_do_on_h100s(spread):
    rng, draw = random.Random(0), STEP_SPREADS[spread]
    studies = [[abs(draw(rng) - draw(rng)) for _ in range(41)] for _ in range(1000)]
    differences = [difference for study in studies for difference in study]
    robust_sigma = 1.4826 * median(differences) / 2**0.5
    rms = (sum(difference**2 for difference in differences) / len(differences) / 2) ** 0.5
    assert (robust_sigma, rms) == pytest.approx((0.010, 0.019), abs=0.001)
    assert quantiles(differences, n=10)[-1] == pytest.approx(0.05, abs=0.005)
    low, _, high = quantiles(map(max, studies))  # The worst of 41 pairs varies much.
    assert low < 0.10 < high


@pytest.mark.parametrize(("baseline_runs", "exclusive", "gemm", "step"), simulated.CLAIMS)
@pytest.mark.parametrize("spread", [None, *STEP_SPREADS])
def test_a_slowdown_is_caught_in_95_of_100_runs(spread, baseline_runs, exclusive, gemm, step):
    case = (spread, step if spread else gemm, baseline_runs, exclusive)
    assert simulated.caught(random.Random(0), 1000, *case) >= 950


@pytest.mark.parametrize(("baseline_runs", "exclusive"), [(5, False), (1, False), (5, True)])
def test_fewer_than_1_in_100_healthy_runs_raise_an_alarm(baseline_runs, exclusive):
    alarms = simulated.alarms(random.Random(0), 300, "quick", baseline_runs, exclusive)
    assert max(alarms.values()) < 3


def steady(ms, host=1e-5, card="a"):
    return Run.of([ms / 1000] * 30, host, card)


def verdict(now, later=None, baseline=None, disturbance=None, threshold=None, step=False):
    def measure():
        return later or now.runs[0]

    baseline = baseline or entry(*[steady(1)] * 5)
    return timing.judge(baseline, now, disturbance, measure, measure, threshold, step=step)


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


def test_a_whole_step_has_its_own_noise_even_if_the_host_bounds_it():
    assert verdict(entry(steady(1.04))).word == "slower"
    assert verdict(entry(steady(1.04)), step=True).word == "same"
    baseline, now = entry(*[steady(1, host=0.001)] * 5), entry(steady(1.08, host=0.00108))
    assert verdict(now, baseline=baseline).word == "same"
    assert verdict(now, baseline=baseline, step=True).word == "slower"


def test_one_odd_run_of_a_step_is_no_slowdown():
    assert verdict(entry(steady(1.12)), baseline=entry(steady(1)), step=True).word == "inconclusive"


def test_a_steps_baseline_does_not_travel_to_another_host():
    found = verdict(entry(steady(1.13), host_cpu="B"), step=True)
    assert (found.word, "depends on its host" in found.cause) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("first", "second", "word"),
    [
        (1.06, 1.06, "slower"),
        (1.04, 1.04, "inconclusive"),
        (1.04, 2, "inconclusive"),
        (2, 1, "same"),
    ],
)
def test_without_a_fresh_process_both_measurements_must_be_too_slow(first, second, word):
    baseline = entry(*[steady(1)] * 5)
    found = timing.judge(baseline, entry(steady(first)), None, lambda: steady(second), None)
    assert (found.word, "in one process" in found.cause) == (word, word != "same")


def test_only_fresh_processes_decide_after_an_unlucky_one():
    fresh = iter([steady(1.09), *[steady(1)] * 5])
    baseline, now = entry(*[steady(1)] * 5), entry(steady(1.09))
    found = timing.judge(baseline, now, None, lambda: steady(1.09), lambda: next(fresh), step=True)
    assert found.word == "same"

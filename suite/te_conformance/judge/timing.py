"""Decides whether a benchmark became slower. docs/benchmarks.md gives the method."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Literal

from te_conformance.store.baselines import Entry, Run, changes

Word = Literal["same", "faster", "slower", "inconclusive", "no baseline"]


@dataclass(frozen=True)
class Noise:
    """What is assumed of a kind of timing until its runs show more."""

    between_runs: float
    threshold: float
    """A smaller change is not worth a failure."""


GPU_BOUND = Noise(between_runs=0.01, threshold=0.03)
HOST_BOUND = Noise(between_runs=0.04, threshold=0.10)
# A busy neighbour on the same core or cache slows a CPU 1.5 times, for minutes and unseen.
ON_CPU = Noise(between_runs=0.08, threshold=0.70)
# Cards of one model hold different clocks at the same power. More runs do not average that out.
BETWEEN_CARDS = 0.015

# One false alarm in 30,000 comparisons, so under 1 in 100 runs of 200 benchmarks.
SIGMAS = 4.0
FRESH_PROCESSES = 4
# The assumed noise weighs as much as this many observed runs.
PRIOR_RUNS = 8
# The GPU waits for the host if launching a call takes about as long as running it.
HOST_SHARE = 0.8
# The allocator hands out blocks up to 1 MiB too large, depending on what ran before.
MEMORY_GROWTH, MEMORY_SLACK_ON_GPU = 0.05, 8 * 2**20


@dataclass(frozen=True)
class Verdict:
    word: Word
    cause: str = ""
    ratio: float | None = None
    limit: float = math.inf
    """The ratio beyond which a slowdown is large and significant."""


class CannotTell(Exception):
    """A measurement was disturbed or did not finish."""


def is_host_bound(run: Run) -> bool:
    return run.host_ms is not None and run.host_ms >= HOST_SHARE * run.median_ms


def judge(
    baseline: Entry | None,
    now: Entry,
    disturbance: str | None,
    again: Callable[[], Run],
    afresh: Callable[[], Run],
    threshold: float | None = None,
) -> Verdict:
    """`again` measures once more in this process, `afresh` in a new one."""
    if baseline is None:
        return Verdict("no baseline")
    if baseline.workload_version != now.workload_version:
        return Verdict("no baseline", "the workload has changed since the baseline was saved")
    ratio = now.median_ms / baseline.median_ms
    if cause := disturbance or incomparable(baseline, now):
        return Verdict("inconclusive", cause, ratio)
    try:
        return _confirmed(baseline.runs, now.runs[0], again, afresh, threshold)
    except CannotTell as error:
        return Verdict("inconclusive", f"a slowdown could not be confirmed: {error}", ratio)


def between(before: Sequence[Run], after: Sequence[Run]) -> Verdict:
    """For stored runs, which cannot be measured again."""
    noise = _noise(before)
    change, error = _change(before, after, noise)
    if abs(change) <= max(math.log1p(noise.threshold), SIGMAS * error):
        return Verdict("same", ratio=math.exp(change))
    return Verdict("slower" if change > 0 else "faster", ratio=math.exp(change))


def memory_limit(baseline: Entry) -> float:
    on_gpu = baseline.runs[0].host_ms is not None
    return baseline.peak_memory_bytes * (1 + MEMORY_GROWTH) + MEMORY_SLACK_ON_GPU * on_gpu


def changed_stack(baseline: Entry, now: Entry) -> str:
    return ", ".join(changes(baseline.conditions, now.conditions))


def incomparable(baseline: Entry, now: Entry) -> str | None:
    then, here = baseline.conditions, now.conditions
    if then.power_limit_w and here.power_limit_w and then.power_limit_w != here.power_limit_w:
        return f"the power limit is {here.power_limit_w:g} W, and was {then.power_limit_w:g} W"
    if then.host_cpu != here.host_cpu and any(map(is_host_bound, [*baseline.runs, *now.runs])):
        return f"it is bound by the host, and the baseline's host was another ({then.host_cpu})"
    return None


def _confirmed(
    baseline: Sequence[Run],
    first: Run,
    again: Callable[[], Run],
    afresh: Callable[[], Run],
    threshold: float | None,
) -> Verdict:
    noise = _noise(baseline)
    large = math.log1p(noise.threshold if threshold is None else threshold)

    def suspicious(change: float, error: float) -> bool:
        return change > max(large * 2 / 3, 2 * error)

    runs = [first]
    change, error = _change(baseline, runs, noise)
    confirmed = False
    if suspicious(change, error):
        runs = [again()]  # The first run was picked for being slow, so it no longer counts.
        change, error = _change(baseline, runs, noise)
        confirmed = change > max(large, 2 * SIGMAS * error)  # No process differs by this much.
    while not confirmed and suspicious(change, error) and len(runs) <= FRESH_PROCESSES:
        runs.append(afresh())
        change, error = _change(baseline, runs, noise)
        confirmed = change > max(large, SIGMAS * error)

    ratio, limit = math.exp(change), math.exp(max(large, SIGMAS * error))
    if confirmed:
        how = f"in {len(runs)} processes" if len(runs) > 1 else "twice"
        return Verdict("slower", f"measured {how}", ratio, limit)
    if change > large:
        return Verdict("inconclusive", "the timings are too noisy to tell", ratio)
    return Verdict("faster" if -change > max(large, SIGMAS * error) else "same", ratio=ratio)


def _noise(baseline: Sequence[Run]) -> Noise:
    if baseline[0].host_ms is None:
        return ON_CPU
    return HOST_BOUND if any(map(is_host_bound, baseline)) else GPU_BOUND


def _change(baseline: Sequence[Run], runs: Sequence[Run], noise: Noise) -> tuple[float, float]:
    """The log of the slowdown, and its standard error."""
    before, after = ([math.log(run.median_ms) for run in side] for side in (baseline, runs))
    assumed = noise.between_runs**2 + median(_median_error(run) for run in [*baseline, *runs]) ** 2
    squares = sum((value - fmean(side)) ** 2 for side in (before, after) for value in side)
    observed = (PRIOR_RUNS * assumed + squares) / (PRIOR_RUNS + len(before) + len(after) - 2)
    variance = max(assumed, observed) * (1 / len(before) + 1 / len(after))
    if any(run.card != runs[0].card for run in baseline):
        variance += BETWEEN_CARDS**2
    return fmean(after) - fmean(before), math.sqrt(variance)


def spread(run: Run) -> float:
    """The samples' relative standard deviation, estimated so that outliers do not count."""
    return 1.4826 * median(abs(math.log(sample / run.median_ms)) for sample in run.samples_ms)


def _median_error(run: Run) -> float:
    return 1.2533 * spread(run) / math.sqrt(len(run.samples_ms))

"""Decides whether a benchmark became slower. docs/benchmarks.md gives the method."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import Literal, NamedTuple

from te_conformance.store.baselines import Entry, Run, changes

Word = Literal["same", "faster", "slower", "inconclusive", "no baseline"]


@dataclass(frozen=True)
class Noise:
    """What is assumed of a kind of timing until its runs show more."""

    between_runs: float
    threshold: float
    """A smaller change is not worth a failure."""
    outlier: float = 0.0
    """How far off a single healthy run may be, where the tails are heavier than a Gaussian's."""
    suspect_sigmas: float = 2.0
    """From how many standard errors on a timing is measured again, which takes time."""


GPU_BOUND = Noise(between_runs=0.01, threshold=0.03)
HOST_BOUND = Noise(between_runs=0.04, threshold=0.10)
# Megatron-LM's golden values hold 41 pairs of runs on H100s. A run's RMS is 1.9%, one pair in ten
# is 5% apart, and the worst 10%. That fits one run in six being disturbed with a sigma of 4.4%,
# so an outlier gets four of those, as every other error does.
# Most runs lie well within the RMS (robust sigma 1.0%), so few are suspect even at one error.
WHOLE_STEP = Noise(between_runs=0.019, threshold=0.05, outlier=4 * 0.044, suspect_sigmas=1.0)
# A busy neighbour on the same core or cache slows a CPU 1.5 times, for minutes and unseen.
ON_CPU = Noise(between_runs=0.08, threshold=0.70)
# Cards of one model hold different clocks at the same power. More runs do not average that out.
BETWEEN_CARDS = 0.015

# One false alarm in 30,000 comparisons, so under 1 in 100 runs of 200 benchmarks.
SIGMAS = 4.0
# Two or three usually decide. The rest are for when an outlier is among them.
FRESH_PROCESSES = 6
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


class Place(NamedTuple):
    """What decides whether two timings on one model of device can be compared."""

    power_limit_w: float | None
    host_cpu: str
    host_bound: bool

    @classmethod
    def of(cls, entry: Entry) -> "Place":
        host_bound = any(map(is_host_bound, entry.runs))
        return cls(entry.conditions.power_limit_w, entry.conditions.host_cpu, host_bound)

    def incomparable(self, now: "Place", step: bool) -> str | None:
        if self.power_limit_w and now.power_limit_w and self.power_limit_w != now.power_limit_w:
            return f"the power limit is {now.power_limit_w:g} W, and was {self.power_limit_w:g} W"
        host = self.host_cpu
        if host != now.host_cpu and (self.host_bound or now.host_bound):
            return f"it is bound by the host, and the baseline's host was another ({host})"
        # Megatron-LM's steps differ by a median of 13% between two clusters of H100s.
        if host != now.host_cpu and step:
            return f"a whole step depends on its host, and the baseline's was another ({host})"
        return None


class CannotTell(Exception):
    """A measurement was disturbed or did not finish."""


def is_host_bound(run: Run) -> bool:
    return run.host_ms is not None and run.host_ms >= HOST_SHARE * run.median_ms


def judge(
    baseline: Entry | None,
    now: Entry,
    disturbance: str | None,
    again: Callable[[], Run],
    afresh: Callable[[], Run] | None,
    threshold: float | None = None,
    *,
    step: bool = False,
) -> Verdict:
    """`again` measures once more in this process, `afresh` in a new one if the card admits one.

    `step` says that a whole training step was timed.
    """
    if baseline is None:
        return Verdict("no baseline")
    if baseline.workload_version != now.workload_version:
        return Verdict("no baseline", "the workload has changed since the baseline was saved")
    ratio = now.median_ms / baseline.median_ms
    if cause := disturbance or incomparable(baseline, now, step):
        return Verdict("inconclusive", cause, ratio)
    noise = noise_of(baseline.runs, step)
    if threshold is not None:
        noise = replace(noise, threshold=threshold)
    try:
        return _confirmed(baseline.runs, now.runs[0], again, afresh, noise)
    except CannotTell as error:
        return Verdict("inconclusive", f"a slowdown could not be confirmed: {error}", ratio)


def memory_limit(baseline: Entry) -> float:
    return peak_limit(baseline.peak_memory_bytes, on_gpu=baseline.runs[0].host_ms is not None)


def peak_limit(peak_bytes: int, on_gpu: bool) -> float:
    return peak_bytes * (1 + MEMORY_GROWTH) + MEMORY_SLACK_ON_GPU * on_gpu


def changed_stack(baseline: Entry, now: Entry) -> str:
    return ", ".join(changes(baseline.conditions, now.conditions))


def incomparable(baseline: Entry, now: Entry, step: bool) -> str | None:
    return Place.of(baseline).incomparable(Place.of(now), step)


def _confirmed(
    baseline: Sequence[Run],
    first: Run,
    again: Callable[[], Run],
    afresh: Callable[[], Run] | None,
    noise: Noise,
) -> Verdict:
    large = math.log1p(noise.threshold)

    def suspicious(change: float, error: float) -> bool:
        return change > max(large * 2 / 3, noise.suspect_sigmas * error)

    here, fresh = first, list[Run]()
    change, error, limit = _change(baseline, [here], noise)
    if suspect := suspicious(change, error):
        # The first timing was picked for being slow, so it must repeat: the quicker one counts.
        here = min(first, again(), key=lambda run: run.median_ms)
        change, error, limit = _change(baseline, [here], noise)
    # No process differs by twice the errors. If no other can be asked, this one counts as one run.
    confirmed = suspect and change > max(limit, 2 * SIGMAS * error if afresh else 0)
    while afresh and suspect and not confirmed and len(fresh) < FRESH_PROCESSES:
        if suspect := suspicious(*_change(baseline, [here, *fresh], noise)[:2]):
            fresh.append(afresh())
            # This process was picked for being slow too, so only the fresh ones decide.
            change, error, limit = _change(baseline, fresh, noise)
            confirmed = change > limit

    ratio = math.exp(change)
    alone = "" if afresh else " in one process (the GPU is in exclusive-process mode)"
    if confirmed:
        how = f"in {1 + len(fresh)} processes" if fresh else "twice"
        return Verdict("slower", f"measured {how}{alone}", ratio, math.exp(limit))
    if change > large:
        return Verdict("inconclusive", f"the timings are too noisy to tell{alone}", ratio)
    return Verdict("faster" if -change > limit else "same", ratio=ratio)


def noise_of(baseline: Sequence[Run], step: bool) -> Noise:
    if baseline[0].host_ms is None:
        return ON_CPU
    if step:  # Also one that the host bounds: what was measured goes before what is assumed.
        return WHOLE_STEP
    return HOST_BOUND if any(map(is_host_bound, baseline)) else GPU_BOUND


def _change(
    baseline: Sequence[Run], runs: Sequence[Run], noise: Noise
) -> tuple[float, float, float]:
    """The log of the slowdown, its standard error, and where it becomes large and significant."""
    before, after = ([math.log(run.median_ms) for run in side] for side in (baseline, runs))
    assumed = noise.between_runs**2 + median(median_error(run) for run in [*baseline, *runs]) ** 2
    then, now = fmean(before), fmean(after)
    squares = sum((x - then) ** 2 for x in before) + sum((x - now) ** 2 for x in after)
    observed = (PRIOR_RUNS * assumed + squares) / (PRIOR_RUNS + len(before) + len(after) - 2)
    variance = max(assumed, observed) * (1 / len(before) + 1 / len(after))
    if any(run.card != runs[0].card for run in baseline):
        variance += BETWEEN_CARDS**2
    error = math.sqrt(variance)
    by_one_outlier = noise.outlier / min(len(before), len(after))
    return now - then, error, max(math.log1p(noise.threshold), SIGMAS * error, by_one_outlier)


def spread(run: Run) -> float:
    """The samples' relative standard deviation, estimated so that outliers do not count."""
    middle = run.median_ms
    return 1.4826 * median([abs(math.log(sample / middle)) for sample in run.samples_ms])


def median_error(run: Run) -> float:
    return 1.2533 * spread(run) / math.sqrt(len(run.samples_ms))

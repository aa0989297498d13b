"""Decides whether a series of stored timings ends slower than it once was.

Nothing can be measured again, so further nights are the confirmation: the median of the latest few
is compared with the best median of a few earlier ones. docs/reports.md gives the method. `logs`
are log times, oldest first, along the last axis.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from te_conformance.timing.verdict import BETWEEN_CARDS, GPU_BOUND, WHOLE_STEP, Noise

Logs = NDArray[np.float64]

# A history is judged again every night, so 130 timings make 8,000 verdicts in two months, each
# against the luckiest earlier nights. A pair of reports makes 130, with one alarm in 2,000.
NIGHTLY_SIGMAS, PAIR_SIGMAS = 5.5, 4.5
# For each number of nights, how far outliers can move their median, as a multiple of
# `Noise.outlier`. Each is set by simulating Megatron-LM's steps: tests/simulated_history.py.
WINDOWS = {1: 1.25, 2: 1.05, 3: 0.95, 5: 0.7, 9: 0.45, 15: 0.33}
# With fewer, a real change could pass for the series' own noise.
NIGHTS_TO_SHOW_NOISE = 9
# A Gaussian falls by three sigmas once in 740 times, and Megatron-LM's steps once in 20.
ODD_FALL, ODD_SHARE = 3 * math.sqrt(2) * GPU_BOUND.between_runs, 0.01


@dataclass(frozen=True)
class Shift:
    before: float
    after: float
    since: int
    gradual: bool


def has_odd_nights(changes: Logs) -> bool:
    """Whether kernels vary as much as steps do here, given their changes on an unchanged stack.

    Nothing gets faster by itself, so a fall is noise, whereas a rise may be a regression.
    """
    odd = (changes < -ODD_FALL) & (changes > -WHOLE_STEP.outlier)
    return bool(odd.sum() > ODD_SHARE * changes.size)


def rises(logs: Logs, noise: Noise, error: float) -> NDArray[np.bool_]:
    """Whether `rise` would find one on a single card, for many series at once."""
    return np.max([excess for excess, *_ in _trials(logs, noise, error, 0)], axis=0) > 1


def rise(logs: Logs, noise: Noise, error: float, on_this_card: int) -> Shift | None:
    """`error` is that of one run's median. The last `on_this_card` runs share a card."""
    for first in dict.fromkeys([0, len(logs) - on_this_card]):
        between_cards = BETWEEN_CARDS * (len(logs) - first > on_this_card)
        trials = _trials(logs[first:], noise, error, between_cards)
        best = max(trials, key=lambda trial: float(trial[0]), default=None)
        if best and best[0] > 1:
            _, levels, after = best
            return _locate(logs, first + int(levels.argmin()), float(levels.min()), float(after))
    return None


def _trials(
    logs: Logs, noise: Noise, error: float, between_cards: float
) -> Iterator[tuple[Logs, Logs, Logs]]:
    """For each pair of windows: the rise over its limit, the earlier levels, and the latest."""
    nights = logs.shape[-1]
    sigmas = PAIR_SIGMAS if nights == 2 else NIGHTLY_SIGMAS
    variance = np.maximum(noise.between_runs**2 + error**2, _shown_noise(logs) ** 2)

    def limit(*windows: int) -> Logs:
        share = sum(1 if size == 1 else 1.5 / size for size in windows)  # A median's variance.
        by_outliers = noise.outlier * (1 if nights == 2 else WINDOWS[min(windows)])
        by_noise = sigmas * np.sqrt(variance * share + between_cards**2)
        return np.maximum(by_noise, max(math.log1p(noise.threshold), by_outliers))

    sizes = [size for size in WINDOWS if size < nights]
    # Of two runs, the one nearer to the other side counts.
    latest = {size: np.sort(logs[..., -size:])[..., (size - 1) // 2] for size in sizes}
    for earlier in sizes:
        if earlier == 1:
            levels = _lone_levels(logs, limit(1, 1), noise.threshold)
        else:
            levels = np.sort(sliding_window_view(logs, earlier, axis=-1))[..., earlier // 2]
        for recent in (size for size in sizes if size + earlier <= nights):
            candidates = levels[..., : nights - recent - earlier + 1]
            if recent == earlier == 1 and nights > 2:  # Both may be odd, and there are others.
                candidates = np.where(np.arange(nights - 1) > 0, candidates, np.inf)
            before, after = candidates.min(axis=-1), latest[recent]
            lasts = logs[..., -1] > (before + after) / 2  # Or it has just been fixed.
            yield np.where(lasts, after - before, 0) / limit(recent, earlier), candidates, after


def _lone_levels(logs: Logs, limit: Logs, threshold: float) -> Logs:
    """Single nights that may serve as a reference: the first, and speed-ups that partly lasted."""
    before, night, after = logs[..., :-2], logs[..., 1:-1], logs[..., 2:]
    real = (before - night > limit[..., None]) & (before - after > threshold)
    return np.concatenate([logs[..., :1], np.where(real, night, np.inf)], axis=-1)


def _shown_noise(logs: Logs) -> Logs:
    """From the changes between neighbours, which a step, a drift or an odd night hardly moves."""
    if logs.shape[-1] < NIGHTS_TO_SHOW_NOISE:
        return np.zeros(logs.shape[:-1])
    return 1.4826 / math.sqrt(2) * np.median(np.abs(np.diff(logs)), axis=-1)


def _locate(logs: Logs, best: int, before: float, after: float) -> Shift:
    """The change point is the split that misclassifies the fewest runs."""
    sides = np.where(logs[best:-1] > (before + after) / 2, 1, -1).cumsum()
    since = best + len(sides) - int(sides[::-1].argmin())
    jump = np.median(logs[since : since + 3]) - np.median(logs[max(best, since - 3) : since])
    if jump >= (after - before) / 2:
        return Shift(before, after, since, gradual=False)
    # Wide windows find a drift best, but their medians fall short of its ends.
    start, end = float(np.median(logs[best : best + 3])), float(np.median(logs[-3:]))
    return Shift(min(before, start), max(after, end), best, gradual=True)

"""How each timing of the last report stands against its history."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, takewhile
from statistics import median

import numpy as np

from te_conformance.report.accepting import Accepted
from te_conformance.report.changes import Finding, Trend
from te_conformance.report.nights import Night, Timing
from te_conformance.timing import series, verdict

Series = Mapping[int, Timing]
"""By the night's index."""

# A neighbour's job or a hot day can spoil a night or two. After that, a slowdown would go unseen.
UNJUDGED_NIGHTS = 3
_ODD_NIGHTS = "kernels vary as much as whole steps do in these reports, so they are judged as steps"


def judge(nights: Sequence[Night], accepted: Accepted) -> tuple[list[Trend], list[Finding]]:
    latest = nights[-1].timings
    comparable = {key: _comparable(key, nights) for key in latest}
    kernels = [comparable[key] for key, now in latest.items() if now.noise == verdict.GPU_BOUND]
    odd = series.has_odd_nights(np.array(list(_on_unchanged_stacks(kernels, nights))))
    trends, findings = [], [Finding(kind="notice", text=_ODD_NIGHTS)] * odd
    for key, now in latest.items():
        ms = [comparable[key][i].ms if i in comparable[key] else None for i in range(len(nights))]
        start = accepted.last_known(comparable[key].__contains__, key)
        counting = {index: timing for index, timing in comparable[key].items() if index >= start}
        if now.disturbance or len(counting) < 2:
            why = now.disturbance or _why_alone(key, nights[start:])
            text = f"{key}: not compared, as {why}"
            trends.append(Trend(key=key, verdict="not compared", text=text, ms=ms))
            unjudged = _unjudged(key, nights)
            if len(unjudged) >= UNJUDGED_NIGHTS and unjudged[0] > (accepted.start(key) or -1):
                since = nights[unjudged[0]].name
                text += f"; it has not been judged in {len(unjudged)} reports, since {since}"
                findings.append(
                    Finding(kind="notice", text=text, regression=True, subject=key, since=since)
                )
            elif now.disturbance or any(
                key in night.timings for night in _alike(nights[start:])[:-1]
            ):
                findings.append(Finding(kind="notice", text=text, subject=key))
            continue
        noise = verdict.WHOLE_STEP if odd and now.noise == verdict.GPU_BOUND else now.noise
        moved = _time(key, counting, noise, nights)
        findings += filter(None, [moved, _memory(key, counting, nights)])
        text = moved.text if moved else f"{key}: {_steady(counting)}"
        word = moved.kind if moved and moved.kind != "notice" else "steady"
        trends.append(Trend.model_validate({"key": key, "verdict": word, "text": text, "ms": ms}))
    return trends, findings


def _alike(nights: Sequence[Night]) -> list[Night]:
    return [night for night in nights if night.setting.model == nights[-1].setting.model]


def _comparable(key: str, nights: Sequence[Night]) -> Series:
    now, model = nights[-1].timings[key], nights[-1].setting.model
    return {
        index: then
        for index, night in enumerate(nights)
        if (then := night.timings.get(key)) and night.setting.model == model
        if not then.disturbance and not _why_not(then, now)
    }


def _why_not(then: Timing, now: Timing) -> str | None:
    if then.version != now.version:
        return "the workload has changed"
    return then.place.incomparable(now.place, now.is_step)


def _unjudged(key: str, nights: Sequence[Night]) -> list[int]:
    """The latest nights in a row whose timing was disturbed, or like no earlier one."""
    model = nights[-1].setting.model
    timed = {i: n.timings[key] for i, n in enumerate(nights) if key in n.timings}
    timed = {i: timing for i, timing in timed.items() if nights[i].setting.model == model}

    def is_unjudged(index: int) -> bool:
        earlier = [timing for i, timing in timed.items() if i < index]
        alone = all(then.disturbance or _why_not(then, timed[index]) for then in earlier)
        return bool(timed[index].disturbance or (earlier and alone))

    return sorted(takewhile(is_unjudged, reversed(timed)))


def _why_alone(key: str, nights: Sequence[Night]) -> str:
    *earlier, now = (night.timings[key] for night in _alike(nights) if key in night.timings)
    if not earlier:
        return "there is no earlier timing"
    return _why_not(earlier[-1], now) or "the earlier timing was disturbed"


def _on_unchanged_stacks(timings: Sequence[Series], nights: Sequence[Night]) -> Iterator[float]:
    stacks = [night.stack for night in nights]
    for each in timings:
        for (i, before), (j, after) in pairwise(each.items()):
            if stacks[i] == stacks[j]:
                yield math.log(after.ms / before.ms)


def _time(key: str, runs: Series, noise: verdict.Noise, nights: Sequence[Night]) -> Finding | None:
    timings, names = list(runs.values()), [nights[index].name for index in runs]
    logs, error = np.log([t.ms for t in timings]), median(t.error for t in timings)
    on_this_card = len(list(takewhile(lambda t: t.card == timings[-1].card, reversed(timings))))
    for sign in (1, -1):
        if shift := series.rise(sign * logs, noise, error, on_this_card):
            before, after = math.exp(sign * shift.before), math.exp(sign * shift.after)
            text = f"{key}: {'slower' if sign > 0 else 'faster'} by {abs(after / before - 1):.1%}"
            text += f"{', gradually' * shift.gradual} since {names[shift.since]}"
            return Finding(
                kind="slower" if sign > 0 else "faster",
                text=f"{text} ({before:.4g} -> {after:.4g} ms), against the reports before that",
                regression=sign > 0,
                subject=key,
                since=names[shift.since],
                ratio=after / before,
            )
    ratio = timings[-1].ms / _recent_ms(runs)
    if ratio <= 1 + noise.threshold:
        return None
    text = f"{key}: {_steady(runs)}, but {names[-1]} took {ratio - 1:.1%} longer"
    text += f" than that, {timings[-1].ms:.4g} ms: too early to tell"
    return Finding(kind="notice", text=text, subject=key, since=names[-1], ratio=ratio)


def _recent_ms(runs: Series) -> float:
    return median(timing.ms for timing in list(runs.values())[-10:-1])


def _steady(runs: Series) -> str:
    return f"steady at {_recent_ms(runs):.4g} ms"


def _memory(key: str, runs: Series, nights: Sequence[Night]) -> Finding | None:
    peaks = {index: timing.peak_bytes for index, timing in runs.items()}
    least, now = min(peaks.values()), runs[len(nights) - 1]
    limit = verdict.peak_limit(least, on_gpu=now.noise != verdict.ON_CPU)
    over = list(takewhile(lambda index: peaks[index] > limit, reversed(peaks)))
    if not over:
        return None
    since, sizes = nights[over[-1]].name, f"{least / 2**20:.1f} -> {now.peak_bytes / 2**20:.1f}"
    return Finding(
        kind="memory",
        text=f"{key}: peak memory {sizes} MiB since {since}",
        regression=True,
        subject=key,
        since=since,
        ratio=now.peak_bytes / least if least else None,
    )

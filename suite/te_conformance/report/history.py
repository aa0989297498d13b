"""What changed over two or more runs, oldest first."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from te_conformance.store import upgrades
from te_conformance.store.baselines import SUITE
from te_conformance.store.results import Check, Results, Setting
from te_conformance.store.timings import TimingResult
from te_conformance.timing import verdict as timing

# Healthy errors are the same from night to night at one seed, and move less than this across seeds.
ERROR_GROWTH = 0.25
_BARS = "▁▂▃▄▅▆▇█"


@dataclass
class Changes:
    stack: list[str] = field(default_factory=list)
    regressions: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)


def compare(runs: Mapping[str, Results]) -> Changes:
    """`runs` are by name. The last one is judged."""
    changes, (last_name, last) = Changes(stack=_stack(runs)), list(runs.items())[-1]
    if last.ending.status != "passed":
        during = f" during {', '.join(last.ending.running)}" * bool(last.ending.running)
        was = list(runs.values())[-2].ending.status
        worse = last.ending.status != "failed" or was == "passed"
        line = f"{last_name} ended as {last.ending.status}{during}"
        (changes.regressions if worse else changes.others).append(line)

    checks = {name: {check.key: check for check in run.checks} for name, run in runs.items()}
    settings = [run.setting for run in runs.values()]
    for key in dict.fromkeys(key for by_key in checks.values() for key in by_key):
        _outcome(key, {name: by_key.get(key) for name, by_key in checks.items()}, settings, changes)

    timings: dict[str, dict[str, TimingResult]] = {}
    for name, run in runs.items():
        for result in run.timings if run.setting.model == last.setting.model else []:
            timings.setdefault(result.key, {})[name] = result
    for key, series in timings.items():
        if last_name in series:
            _timing(key, series, changes)
    return changes


def _stack(runs: Mapping[str, Results]) -> list[str]:
    def facts_of(s: Setting) -> dict[str, object]:
        ours = {SUITE: s.suite, "seed": s.seed, "level": s.level}
        return {"device": s.device, **s.stack, **s.flags, **ours}

    facts = [(name, facts_of(run.setting)) for name, run in runs.items()]
    return [
        f"{name}: {fact} {before.get(fact)} -> {after.get(fact)}"
        for (_, before), (name, after) in pairwise(facts)
        for fact in before | after
        if before.get(fact) != after.get(fact)
    ]


def _outcome(
    key: str, series: Mapping[str, Check | None], settings: Sequence[Setting], changes: Changes
) -> None:
    names, checks = list(series), list(series.values())
    outcomes = [check.outcome if check else "absent" for check in checks]
    now = outcomes[-1]
    since = max((i + 1 for i, outcome in enumerate(outcomes) if outcome != now), default=0)
    if since:
        why = checks[-1].message.partition("\n")[0] if checks[-1] else ""
        worse = now == "failed" or (now != "passed" and "passed" in outcomes)
        if now == "absent" and (
            ours := upgrades.why_absent(
                key, settings[since - 1], settings[since], settings[-1].level
            )
        ):
            why, worse = ours, False
        line = f"{key}: {outcomes[since - 1]} -> {now} in {names[since]}" + f" ({why})" * bool(why)
        (changes.regressions if worse else changes.others).append(line)
    elif now == "passed" and checks[0] and checks[-1]:
        before, after = (
            max((m.used or 0 for m in c.measures), default=0) for c in (checks[0], checks[-1])
        )
        if after - before > ERROR_GROWTH:
            changes.others.append(
                f"{key}: error grew from {before:.0%} to {after:.0%} of its limit"
            )


def _timing(key: str, series: Mapping[str, TimingResult], changes: Changes) -> None:
    now = list(series.values())[-1]
    if now.disturbance:
        changes.others.append(f"{key}: not compared, as {now.disturbance}")
        return
    entries = {
        name: result.entry
        for name, result in series.items()
        if not result.disturbance
        and result.entry.workload_version == now.entry.workload_version
        and not timing.incomparable(result.entry, now.entry, now.is_step)
    }
    if len(entries) < 2:
        changes.others += [f"{key}: no earlier timing is comparable"] * (len(series) > 1)
        return
    first, runs = next(iter(entries.values())), [entry.runs[0] for entry in entries.values()]
    if now.entry.peak_memory_bytes > timing.memory_limit(first):
        sizes = (f"{entry.peak_memory_bytes / 2**20:.1f}" for entry in (first, now.entry))
        changes.regressions.append(f"{key}: peak memory {' -> '.join(sizes)} MiB")

    logs = [math.log(run.median_ms) for run in runs]

    def misfit(split: int) -> float:
        """Distances from medians, so that one odd night does not pass for a step."""
        return sum(abs(x - median(side)) for side in (logs[:split], logs[split:]) for x in side)

    split = min(reversed(range(1, len(runs))), key=misfit)
    verdict = timing.between(runs[:split], runs[split:], now.is_step)
    trend = f" {_sparkline(logs)}" * (len(runs) > 2)
    if verdict.word in ("slower", "faster") and verdict.ratio:
        line = f"{key}: {verdict.word} by {verdict.ratio - 1:+.1%} since {list(entries)[split]}"
        line += f" ({runs[split - 1].median_ms:.4g} -> {runs[-1].median_ms:.4g} ms){trend}"
        (changes.regressions if verdict.word == "slower" else changes.others).append(line)
    elif trend:
        changes.others.append(f"{key}: steady at {runs[-1].median_ms:.4g} ms{trend}")


def _sparkline(logs: list[float]) -> str:
    span = max(max(logs) - min(logs), 0.2)  # Noise stays flat.
    return "".join(_BARS[round((x - min(logs)) / span * (len(_BARS) - 1))] for x in logs)

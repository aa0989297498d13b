"""Makes a baseline of several runs from the timings in stored reports."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median, median_low
from typing import NamedTuple

from te_conformance.store import baselines, results
from te_conformance.store.baselines import Entry
from te_conformance.store.files import BadFile
from te_conformance.store.results import Check, Results, Setting
from te_conformance.store.timings import HAS_BASELINE, PEAK_MEMORY, SLOWER, TimingResult

ADVISED_RUNS = 5
# One such night would raise the mean and widen the limits. Healthy steps stay within 18%.
SPIKE_RATIO, SPIKE_SIGMAS = 1.25, 5

Timed = Sequence[tuple[Path, Entry]]


class Source(NamedTuple):
    path: Path
    setting: Setting
    timings: list[TimingResult]


def rebuild(reports: Sequence[Path], folder: Path, note: str | None) -> list[str]:
    """Replaces the entries that the reports timed, and says what it did. Raises BadFile."""
    files = {(p / results.FILE if p.is_dir() else p).resolve(): p for p in reports}
    sources = sorted(map(_source, files.values()), key=lambda source: source.setting.started)
    newest = sources[-1]
    model, lines = newest.setting.model, []
    timed: dict[str, list[tuple[Path, Entry]]] = defaultdict(list)
    for path, setting, timings in sources:
        if setting.model != model:
            raise BadFile(path, f"it was measured on {setting.model}, and {newest.path} on {model}")
        for timing in timings:
            if timing.disturbance:
                lines.append(f"left out: {timing.key} in {path}, as {timing.disturbance}")
            else:
                timed[timing.key].append((path, timing.entry))
    if not timed:
        raise BadFile(newest.path, "every timing was disturbed")
    entries = {}
    for key, nights in timed.items():
        kept = _under_the_same_conditions(key, nights[-baselines.KEPT_RUNS :])
        odd = _spikes(kept)
        lines += [f"left out: {key} in {path}, as it took far longer than usual" for path in odd]
        entries[key] = joined([entry for path, entry in kept if path not in odd], note)

    destination = folder / f"{model}.json"
    folder.mkdir(parents=True, exist_ok=True)
    baselines.save(destination, newest.setting.device, entries, extend=False)
    counts = sorted({len(entry.runs) for entry in entries.values()})
    runs = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
    lines.append(f"saved {len(entries)} timings in {destination}; runs of each: {runs}")
    if counts[0] < ADVISED_RUNS:
        lines.append(f"with fewer than {ADVISED_RUNS} runs, small slowdowns are missed")
    return lines


def _source(path: Path) -> Source:
    report = results.load(path)
    if cause := why_unfit(report):
        raise BadFile(path, f"{cause}, so it cannot be part of a baseline")
    return Source(path, report.setting, report.timings)


def why_unfit(report: Results) -> str | None:
    failed = [check for check in report.checks if check.outcome == "failed"]
    status, model = report.ending.status, report.setting.model
    if report.setting.simulated:
        return "the run was simulated"
    if wrong := next((check for check in failed if not _only_missed_its_baseline(check)), None):
        return f"{wrong.key} failed"
    if status != ("failed" if failed else "passed"):
        return f"the run ended as {status}"
    if not model or Path(model).name != model:
        return f"{model!r} is not the name of a model"
    return None if report.timings else "nothing was timed"


def _only_missed_its_baseline(check: Check) -> bool:
    """After a slowdown that the team accepts, every night fails in this way."""
    missed = [measure.subject for measure in check.measures if not measure.passed]
    by_baseline = all(each.startswith((SLOWER, PEAK_MEMORY, HAS_BASELINE)) for each in missed)
    return bool(check.evidence.timings and missed and by_baseline)


def _under_the_same_conditions(key: str, timed: Timed) -> Timed:
    last_path, last = timed[-1]
    for path, entry in reversed(timed):
        if changed := baselines.differences(entry, last):
            cause = f"this changed by {last_path}: {', '.join(changed)}"
            raise BadFile(path, f"its {key} cannot be in the same baseline, since {cause}")
    return timed


def _spikes(timed: Timed) -> list[Path]:
    logs = {path: math.log(entry.runs[0].median_ms) for path, entry in timed}
    usual = median(logs.values())
    sigma = 1.4826 * median(abs(log - usual) for log in logs.values())
    limit = usual + max(math.log(SPIKE_RATIO), SPIKE_SIGMAS * sigma)
    return [path for path, log in logs.items() if log > limit]


def joined(entries: Sequence[Entry], note: str | None) -> Entry:
    runs, peaks = [e.runs[0] for e in entries], [e.peak_memory_bytes for e in entries]
    update = {"runs": runs, "peak_memory_bytes": median_low(peaks), "note": note}
    return entries[-1].model_copy(update=update)

"""A nightly job's folder: its last reports, and the baselines that it builds from its first."""

from collections.abc import Sequence
from datetime import timezone
from pathlib import Path

from te_conformance.store import baselines, files, results
from te_conformance.store.baselines import Entry
from te_conformance.store.results import Results
from te_conformance.timing import rebuilding
from te_conformance.timing.rebuilding import ADVISED_RUNS, SPIKE_RATIO

KEPT_NIGHTS = 120
"""A slow drift shows only over many."""
SETTING = "FP8_REQUIRE_BASELINE"


class Nights:
    """Those of one model of GPU."""

    def __init__(self, folder: Path, model: str) -> None:
        self.history, self.model = folder / "history", model
        self.baseline = folder / "baselines" / f"{model}.json"

    def add(self, report: Path, may_start_a_baseline: bool) -> None:
        """A timing that is in the baseline stays as it is, whatever later nights measure."""
        file = report / results.FILE if report.is_dir() else report
        night = results.load(file)
        self.history.mkdir(parents=True, exist_ok=True)
        name = f"{night.setting.started.astimezone(timezone.utc):%Y-%m-%dT%H%M%S}-{self.model}.json"
        files.write_text(self.history / name, file.read_text())
        for path in self._paths()[:-KEPT_NIGHTS]:
            path.unlink()
        ready = {
            key: rebuilding.joined(entries[:ADVISED_RUNS], "the first good nights")
            for key, entries in self._waiting().items()
            if len(entries) >= ADVISED_RUNS
        }
        if ready and (may_start_a_baseline or self.baseline.exists()):
            self.baseline.parent.mkdir(parents=True, exist_ok=True)
            baselines.save(self.baseline, night.setting.device, ready, extend=False)

    def standing(self, required: bool) -> str:
        """In Markdown, for the job's summary."""
        exists, waiting = self.baseline.exists(), self._waiting()
        if required and not exists:
            return (
                f"**The baseline of {self.model} is lost.** Restore `{self.baseline}` from a job's "
                f"artifact, or commit `{SETTING}: false` until the nights have made a new one."
            )
        left = ADVISED_RUNS - min(map(len, waiting.values()), default=ADVISED_RUNS * exists)
        if left > 0:
            what = f"{len(waiting)} timings have" if exists else f"{self.model} has"
            return (
                f"**Speed is not judged yet: {what} no baseline.** "
                f"Good nights still needed: {left}. A night counts if its checks pass on the same "
                f"stack as the latest, and it takes at most {SPIKE_RATIO - 1:.0%} longer than the "
                "fastest."
            )
        if not required:
            return (
                f"**Speed is judged against the baseline of {self.model}.** Now commit "
                f"`{SETTING}: true` in the CI's file, so that a lost baseline fails the job."
            )
        return f"Speed is judged against the baseline of {self.model}."

    def _paths(self) -> list[Path]:
        return sorted(self.history.glob(f"????-??-??T??????-{self.model}.json"))

    def _waiting(self) -> dict[str, list[Entry]]:
        """For each timing that the latest good night has and the baseline lacks, its good runs."""
        known = baselines.load(self.baseline).benchmarks if self.baseline.exists() else {}
        paths = self._paths()
        good = (night for night in map(results.load, reversed(paths)) if _is_good(night))
        if (latest := next(good, None)) is None:
            return {}
        new = {timing.key: timing.entry for timing in latest.timings if timing.key not in known}
        timed = [t for night in [latest, *(good if new else ())] for t in night.timings][::-1]
        return {
            key: _without_slow_runs(
                [
                    timing.entry
                    for timing in timed
                    if timing.key == key and not timing.disturbance
                    if not baselines.differences(timing.entry, entry)
                ]
            )
            for key, entry in new.items()
        }


def _is_good(night: Results) -> bool:
    return rebuilding.why_unfit(night) is None


def _without_slow_runs(entries: Sequence[Entry]) -> list[Entry]:
    """Against the fastest and not the median, which slow nights would set once they are most."""
    fastest = min((entry.median_ms for entry in entries), default=0)
    return [entry for entry in entries if entry.median_ms <= SPIKE_RATIO * fastest]

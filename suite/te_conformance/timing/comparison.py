"""A run's timings against a baseline: each one's measures, and the lines for the verdict."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from te_conformance.judge.measure import Measure
from te_conformance.spec.models import TIMED
from te_conformance.store import upgrades
from te_conformance.store.baselines import Entry, Run
from te_conformance.store.timings import HAS_BASELINE, PEAK_MEMORY, SLOWER, TimingResult
from te_conformance.timing import verdict as timing
from te_conformance.timing.catalogue import CATALOGUE

Remeasure = Callable[[], TimingResult]


@dataclass(frozen=True)
class Comparison:
    entries: Mapping[str, Entry]
    source: str
    """Where the entries are from or, if there are none, where they were looked for."""
    required: bool
    threshold: float | None

    def judge(
        self, result: TimingResult, again: Remeasure, afresh: Remeasure | None
    ) -> tuple[TimingResult, list[Measure]]:
        """`again` measures once more in this process, and `afresh` in a new one."""
        baseline = self.entries.get(result.key)
        verdict = timing.judge(
            baseline,
            result.entry,
            result.disturbance,
            again=lambda: _undisturbed(again()),
            afresh=(lambda: _undisturbed(afresh())) if afresh else None,
            threshold=self.threshold,
            step=result.is_step,
        )
        measures = []
        if baseline and verdict.word != "no baseline":
            measures = _against(baseline, result.entry, verdict)
        elif self.required and not self._predates(result):
            why = verdict.cause or "--require baseline; --save-baseline adds it"
            measures = [Measure(HAS_BASELINE, 0, why, low=1, best=1)]
        update = {"verdict": verdict.word, "cause": verdict.cause, "ratio": verdict.ratio}
        return result.model_copy(update=update), measures

    def summary(self, results: Sequence[TimingResult]) -> list[str]:
        if not self.entries or not results:
            return []
        counts = Counter(result.verdict for result in results)
        words = ", ".join(f"{n} {word}" for word, n in counts.items())
        causes = Counter(r.cause for r in results if r.verdict == "inconclusive")
        changed = {
            timing.changed_stack(self.entries[result.key], result.entry)
            for result in results
            if result.key in self.entries
        }
        return [
            f"speed: {words}, against {self.source}",
            *(f"inconclusive ({n}): {cause}" for cause, n in causes.items()),
            *(f"changed since the baseline: {change}" for change in sorted(changed) if change),
        ]

    def notices(self, results: Sequence[TimingResult], targets: Collection[str]) -> list[str]:
        """Gaps that a newer release of the suite opened. They are not the user's doing."""
        newer = [result.key for result in results if self._predates(result)]
        retired = [k for k in self._gone(targets) if upgrades.is_retired(k, self.entries[k])]
        notices = {
            "newer than the baseline, so not judged (--save-baseline adds them)": newer,
            "retired since the baseline": retired,
        }
        return [f"notice: {what}: {', '.join(keys)}" for what, keys in notices.items() if keys]

    def gaps(self, results: Sequence[TimingResult], targets: Collection[str]) -> list[str]:
        """What fails under `--require baseline`."""
        if not self.entries:
            return [f"speed: no baseline, so nothing was judged: {self.source}"]
        vanished = [k for k in self._gone(targets) if not upgrades.is_retired(k, self.entries[k])]
        new = [r.key for r in results if r.verdict == "no baseline" and not self._predates(r)]
        judged = any(result.verdict in ("same", "faster", "slower") for result in results)
        return (
            [f"no baseline for: {', '.join(new)}"] * bool(new)
            + [f"vanished or renamed since the baseline: {', '.join(vanished)}"] * bool(vanished)
            + ["speed: nothing could be judged"] * (not judged)
        )

    def _predates(self, result: TimingResult) -> bool:
        """Whether the baseline is older than this workload, and so could not have timed it."""
        return upgrades.is_newer(result.key, result.entry.workload_version, self.entries)

    def _gone(self, targets: Collection[str]) -> list[str]:
        """The timings that no longer exist. Those of a `--model` are not counted."""
        existing = {str(entry.workload) for entry in CATALOGUE}
        parts = {key: key.partition("/") for key in self.entries if f"/{TIMED}" not in key}
        return [k for k, (on, _, name) in parts.items() if on in targets and name not in existing]


def _against(baseline: Entry, now: Entry, verdict: timing.Verdict) -> list[Measure]:
    changed = timing.changed_stack(baseline, now)
    where = f"changed since the baseline: {changed or 'nothing that is recorded'}"
    measures = [
        Measure(
            PEAK_MEMORY,
            now.peak_memory_bytes / 2**20,
            why=f"the same work should need at most {timing.MEMORY_GROWTH:.0%} more than it did",
            high=timing.memory_limit(baseline) / 2**20,
            best=baseline.peak_memory_bytes / 2**20,
            where=where,
        )
    ]
    if verdict.word == "slower":
        assert verdict.ratio is not None
        subject = (
            f"{SLOWER} time over the baseline's {baseline.median_ms:.4g} ms is "
            f"{verdict.ratio - 1:+.0%}: now {verdict.ratio * baseline.median_ms:.4g} ms, and the "
            f"limit is {verdict.limit - 1:+.0%}; as a ratio"
        )
        if baseline.launches is not None and now.launches is not None:
            same = now.launches == baseline.launches
            before = "as before" if same else f"and were {baseline.launches}"
            where += f"; kernel launches in a call are {now.launches}, {before}"
        why = f"beyond it a slowdown is both large and significant; this one was {verdict.cause}"
        measures.append(
            Measure(subject, verdict.ratio, why, high=verdict.limit, best=1, where=where)
        )
    return measures


def _undisturbed(result: TimingResult) -> Run:
    if result.disturbance:
        raise timing.CannotTell(result.disturbance)
    return result.entry.runs[0]

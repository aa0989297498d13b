"""The verdict's lines on a recording that was written or replayed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

from te_conformance.store import recordings
from te_conformance.store.recordings import Index, RecordedLayer
from te_conformance.store.results import Check, Replay, Setting

OUTCOMES: tuple[str, ...] = get_args(Replay.model_fields["outcome"].annotation)


def written(folder: Path, cases: Sequence[RecordedLayer], size: int) -> str:
    targets = Counter(case.target for case in cases)
    counts = ", ".join(f"{count} on {target}" for target, count in targets.items())
    return f"recorded: {counts}, in {folder / recordings.FILE} ({size / 1e6:.1f} MB)"


def lines(folder: Path, index: Index, now: Setting, replayed: Sequence[Check]) -> Iterator[str]:
    """The counts, then the cases: those that fared alike share a line, and the worst come first."""
    found = {recordings.member(c.target, c.parameters): c.evidence.replays[0] for c in replayed}
    counts = Counter(replay.outcome for replay in found.values())
    totals = [f"{outcome} {counts[outcome]}" for outcome in OUTCOMES]  # type: ignore[index]
    if left := len(index.cases) - len(found):
        totals.append(f"not replayed {left}")
    yield f"replay of {folder}: {', '.join(totals)}"
    yield f"  changed since {index.setting.started.date()}: {_changes(index.setting, now)}"
    several = len({case.target for case in index.cases}) > 1
    names: dict[Replay, list[str]] = {}
    for case in (case for case in index.cases if case.member in found):
        recipe = case.precision.recipe
        name = f"{case.name} {recipe.scaling if recipe else case.precision}"
        names.setdefault(found[case.member], []).append(name + f" on {case.target}" * several)
    for replay in sorted(names, key=lambda replay: -OUTCOMES.index(replay.outcome)):
        parts = [replay.outcome, ", ".join(names[replay]), replay.detail]
        yield "  " + ": ".join(filter(None, parts))


def _changes(then: Setting, now: Setting) -> str:
    old, new = ({"device": s.model} | s.stack | s.flags for s in (then, now))
    changes = [
        f"{name} {old.get(name, 'unset')} -> {new.get(name, 'unset')}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]
    return ", ".join(changes) or "nothing in the device, stack or flags"

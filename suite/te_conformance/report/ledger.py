"""The ledger: for each of TE's names, arguments and switches, whether the suite checks it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from te_conformance.machine.capabilities import dotted, release
from te_conformance.report.timings import aligned
from te_conformance.store import ledger

Status = Literal["checked", "left out", "unknown"]

MODULES = (
    *("Linear", "LayerNormLinear", "LayerNormMLP", "GroupedLinear", "LayerNorm", "RMSNorm"),
    *("MultiheadAttention", "TransformerLayer", "ops"),
)
ELSEWHERE = "checked only on other releases of TE"
NAMED_IN_VERDICT = 3


@dataclass(frozen=True)
class Entry:
    name: str
    status: Status
    reason: str | None = None
    needs_gpus: bool = False


@dataclass(frozen=True)
class Ledger:
    te: str
    recorded_on: str
    """The release whose simulated runs say what is checked."""
    entries: list[Entry]

    @property
    def unknown(self) -> list[str]:
        return [entry.name for entry in self.entries if entry.status == "unknown"]

    @property
    def arguments(self) -> dict[str, dict[str, int]]:
        """For each of the main modules and for all of them, its arguments by their status.

        Of `ops`, only those operations count that are not left out as a whole.
        """
        counts = {m: dict.fromkeys(("checked", "left out", "unknown"), 0) for m in MODULES}
        counts["together"] = dict(counts["ops"])
        for module, entry in self._of_modules():
            counts[module][entry.status] += 1
            counts["together"][entry.status] += 1
        return counts

    @property
    def without_gpus(self) -> tuple[int, int]:
        """How many of those arguments are checked, and how many take effect without real GPUs."""
        statuses = [entry.status for _, entry in self._of_modules() if not entry.needs_gpus]
        return statuses.count("checked"), len(statuses)

    def _of_modules(self) -> Iterator[tuple[str, Entry]]:
        omitted = {entry.name for entry in self.entries if entry.status == "left out"}
        for entry in self.entries:
            whole, is_argument, _ = entry.name.partition("(")
            module = whole.partition(".")[0]
            if is_argument and module in MODULES and whole.removesuffix(".forward") not in omitted:
                yield module, entry


def draw_up(te: str, names: Iterable[str]) -> Ledger:
    """A release without a record borrows that of the nearest older one, or else of the oldest."""
    checked, reasons = ledger.load_checked(), ledger.load_reasons()
    recorded = max((r for r in checked if r <= release(te)), default=min(checked))
    elsewhere = dict.fromkeys(set().union(*checked.values()), ELSEWHERE)

    def entry(name: str) -> Entry:
        if name in checked[recorded]:
            return Entry(name, "checked")
        whole = name.partition("(")[0].removesuffix(".forward")
        if group := reasons.get(name) or reasons.get(whole):
            return Entry(name, "left out", group.reason, group.needs_gpus)
        return Entry(name, "left out" if name in elsewhere else "unknown", elsewhere.get(name))

    return Ledger(te, dotted(recorded), [entry(name) for name in names])


def summary(found: Ledger) -> list[str]:
    rows = [
        [module, f"{n['checked'] / max(1, sum(n.values())):.1%}", *map(str, n.values())]
        for module, n in found.arguments.items()
    ]
    checked, possible = found.without_gpus
    totals = Counter(entry.status for entry in found.entries)
    reasons = Counter(entry.reason for entry in found.entries if entry.reason)
    return [
        f"TE {found.te} has {len(found.entries)} names, arguments and switches: "
        f"{totals['checked']} checked, {totals['left out']} left out, {totals['unknown']} unknown.",
        f'"Checked" comes from simulated runs of TE {found.recorded_on}, not from a GPU.',
        "",
        *aligned([["arguments of", "share checked", "checked", "left out", "unknown"], *rows]),
        "Of ops, these count only the operations that are not left out as a whole.",
        f"Of the {possible} that can take effect without several real GPUs, "
        f"{checked / max(1, possible):.1%} are checked.",
        "",
        f"Unknown to this suite: {', '.join(found.unknown) or 'none'}",
        "",
        "Left out (--json names each):",
        *(f"{count:5} {reason}" for reason, count in reasons.most_common()),
    ]


def verdict(found: Ledger) -> list[str]:
    if not (unknown := found.unknown):
        return []
    some = ", ".join(unknown[:NAMED_IN_VERDICT]) + ", ..." * (len(unknown) > NAMED_IN_VERDICT)
    return [f"unknown to this suite ({len(unknown)}): TE's {some}; see `te-conformance coverage`"]

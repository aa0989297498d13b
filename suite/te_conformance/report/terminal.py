"""Fits a run's summary to one screen."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from te_conformance.report.causes import cause_of
from te_conformance.store.results import Check

WIDTH = 100
HANGING_INDENT = " " * 6
LISTED_CHECKS = 6
# The verdict's reasons that may be folded into a count, the least urgent first.
_FOLDABLE = ("known issue", "notice", "skipped")


def wrapped(lines: Iterable[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(
        WIDTH, subsequent_indent=HANGING_INDENT, break_long_words=False, break_on_hyphens=False
    )
    return [part for text in lines for line in text.splitlines() for part in wrapper.wrap(line)]


def fitted(verdict: Sequence[str], height: int) -> list[str]:
    """Shortens until it fits: first the later targets' notes, then one kind of reason at a time."""
    lines = list(verdict)
    if len(wrapped(lines)) > height:
        lines = list(_without_repeated_notes(lines))
    for label in _FOLDABLE:
        found = {i: m for i, line in enumerate(lines) if (m := re.match(rf"{label} \((\d+)", line))}
        if len(wrapped(lines)) > height and len(found) > 1:
            total = sum(int(match[1]) for match in found.values())
            lines[min(found)] = f"{label} ({total}): {len(found)} reasons; -v lists them"
            lines = [line for i, line in enumerate(lines) if i == min(found) or i not in found]
    return wrapped(lines)


def _without_repeated_notes(lines: Iterable[str]) -> Iterator[str]:
    """Of the indented notes under the targets, only the first on each topic is kept."""
    heading, topics = "", set()
    for line in lines:
        if not line.startswith("  "):
            heading = line
        elif heading.startswith("target "):
            if (topic := line.partition(":")[0]) in topics:
                continue
            topics.add(topic)
        yield line


def failure_groups(checks: Sequence[Check]) -> list[list[Check]]:
    """By likely cause. Missed limits, crashes and each type of exception are kept apart."""
    groups: dict[tuple[str, str], list[Check]] = {}
    for check in (check for check in checks if check.outcome == "failed"):
        error = re.match(r"([\w.]+(Error|Exception|Failure))?", check.message)
        assert error
        how = "crash" if check.kind == "crash" else error[0]
        groups.setdefault((cause_of(check, checks).likely, how), []).append(check)
    return list(groups.values())


def describe_group(group: Sequence[Check], checks: Sequence[Check]) -> list[str]:
    cause = cause_of(group[0], checks)
    lines = [f"Likely cause: {cause.likely}.", f"Next step: {cause.next_step}"]
    if others := Counter(check.name for check in group[1:]):
        lines.append(f"{len(group) - 1} more failed for the same likely cause (-v shows each):")
        lines += [f"{count:5} {name}" for name, count in others.most_common(LISTED_CHECKS)]
        if (hidden := len(others) - LISTED_CHECKS) > 0:
            lines.append(f"      and cases of {hidden} more checks")
    return wrapped(lines)

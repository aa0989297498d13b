"""How the checks of the last report differ from those of earlier ones."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from te_conformance.report import issue_changes
from te_conformance.report.accepting import Accepted
from te_conformance.report.changes import Finding, counted
from te_conformance.report.nights import Night
from te_conformance.store import upgrades

# Healthy errors are the same from night to night at one seed, and move less than this across seeds.
ERROR_GROWTH = 0.25
# More checks than this with the same change are counted, not listed.
MANY = 20


def findings(nights: Sequence[Night], accepted: Accepted) -> list[Finding]:
    unlike = [_why_unlike(night, nights[-1]) for night in nights]
    partial = [bool(why) or not night.finished for night, why in zip(nights, unlike, strict=True)]
    issues = list(issue_changes.findings(nights, accepted))
    explained = {key for finding in issues for key in finding.checks}
    keys = dict.fromkeys(key for night in nights for key in night.positions if key not in explained)
    groups: dict[tuple[str, bool], list[Finding]] = defaultdict(list)
    errors = []
    for key in keys:
        start = accepted.start_of_check(key)
        if changed := _outcome(key, nights, partial, start):
            change, finding = changed
            groups[change, finding.regression].append(finding)
        errors += _error(key, nights, start)
    outcomes = [each for (change, _), group in groups.items() for each in _folded(change, group)]
    return [*_not_comparable(nights, unlike), *issues, *outcomes, *errors]


def _why_unlike(night: Night, last: Night) -> str | None:
    then, now = night.setting, last.setting
    if (then.model, then.simulated) != (now.model, now.simulated):
        devices = [f"{s.model}{' (simulated)' * s.simulated}" for s in (then, now)]
        return f"the device was {devices[0]} and is {devices[1]}, so no timing is compared"
    if then.level != now.level:
        return f"the level was {then.level} and is {now.level}"
    if night.positions is last.positions:
        return None
    # A report does not record -m, -k or paths, so they are told by their effect.
    gone = (key for key in night.positions if key not in last.positions)
    gone = (key for key in gone if not upgrades.why_absent(key, then, now, now.level))
    new = (key for key in last.positions if key not in night.positions)
    fewer = last.finished and any(islice(gone, MANY, None))
    more = night.finished and then.suite == now.suite and any(islice(new, MANY, None))
    return "another selection of checks ran" if fewer or more else None


def _not_comparable(nights: Sequence[Night], unlike: Sequence[str | None]) -> Iterator[Finding]:
    for why in dict.fromkeys(filter(None, unlike)):
        *earlier, name = (n.name for n, its in zip(nights, unlike, strict=True) if its == why)
        names = name + f" and {counted(len(earlier), 'earlier report')}" * bool(earlier)
        text = f"{nights[-1].name} is not comparable with {names}: {why}"
        yield Finding(kind="not comparable", text=text)


def _outcome(
    key: str, nights: Sequence[Night], partial: Sequence[bool], start: int
) -> tuple[str, Finding] | None:
    """The last change of a check's outcome: in words that other checks can share, and in full."""
    outcomes = [night.state(key).outcome for night in nights]
    now, why, _ = nights[-1].state(key)
    if now == "failed":  # That is for a known-issues file to excuse.
        start = 0
    first = next(index for index, outcome in enumerate(outcomes) if outcome != "absent")
    differing = [
        index
        for index in range(start, len(nights))
        if outcomes[index] != now
        if not (outcomes[index] == "absent" and partial[index] and index > first)
    ]
    if not differing:
        return None
    last = differing[-1]
    since = outcomes.index(now, last)
    worse = now == "failed" or (now != "passed" and "passed" in outcomes[start:])
    if now == "absent":
        settings = nights[last].setting, nights[since].setting
        if ours := upgrades.why_absent(key, *settings, nights[-1].setting.level):
            why, worse = ours, False
        elif not nights[-1].finished:
            why = "the run did not finish"
    change = f"{outcomes[last]} -> {now} in {nights[since].name}"
    text = f"{key}: {change}" + f" ({why})" * bool(why)
    finding = Finding(
        kind="outcome", text=text, regression=worse, subject=key, since=nights[since].name
    )
    return (text if now == "failed" else change), finding


def _folded(change: str, group: list[Finding]) -> list[Finding]:
    if len(group) <= MANY:
        return group
    keys = [str(finding.subject) for finding in group]
    [(name, number)] = Counter(key.partition("[")[0] for key in keys).most_common(1)
    text = f"{len(keys)} checks: {change} ({number} of them {name})"
    return [group[0].model_copy(update={"text": text, "subject": None, "checks": keys})]


def _error(key: str, nights: Sequence[Night], start: int) -> list[Finding]:
    if nights[-1].state(key).outcome != "passed":
        return []
    first = next(night for night in nights[start:] if night.state(key).outcome == "passed")
    before, after = (night.used[night.positions[key]] for night in (first, nights[-1]))
    if after - before <= ERROR_GROWTH:
        return []
    text = f"{key}: error grew from {before:.0%} to {after:.0%} of its limit"
    return [Finding(kind="error", text=text, subject=key)]

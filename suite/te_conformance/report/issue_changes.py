"""Which known issues are new in the last report, and which are fixed."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from packaging.version import InvalidVersion

from te_conformance.report.accepting import Accepted
from te_conformance.report.changes import Finding
from te_conformance.report.known_issues import EFFECTS
from te_conformance.report.nights import ABSENT, Night
from te_conformance.store.known_issues import SERIOUS, Issue, shipped, within

_REASON = re.compile(r"(?:not run, as it is fatal: )?(([a-z0-9]+(?:-[a-z0-9]+)*): .*|.+)")

Sighting = tuple[str, list[str]]
"""An issue's summary, and the checks that met it."""


def findings(nights: Sequence[Night], accepted: Accepted) -> Iterator[Finding]:
    listed = {issue.id or "": issue for issue in shipped()}
    sightings = [_sightings(night, listed) for night in nights]
    latest = {name: found for night in sightings for name, found in night.items()}
    last = len(nights) - 1
    for name, (summary, keys) in sorted(latest.items()):
        telling = [
            index
            for index, night in enumerate(nights)
            if name in sightings[index]
            or (night.finished and any(night.state(key) != ABSENT for key in keys))
        ]
        shows = name in sightings[last]
        other = [index for index in telling if (name in sightings[index]) != shows]
        if last not in telling or not other:
            continue
        since = nights[next(index for index in telling if index > other[-1])].name
        without, issue = nights[other[-1] if shows else last], listed.get(name)
        outcomes = Counter(without.state(key).outcome for key in keys)
        counts = ", ".join(f"{number} {outcome}" for outcome, number in outcomes.most_common())
        # No check may reach a bug that is there, and another bug may hide it.
        unseen = _is_listed_for(issue, without)
        summary += f" [{EFFECTS[issue.effect]}]" if issue else ""
        if shows:
            start = {key: accepted.start_of_check(key, name) for key in keys}
            passed = any(n.state(k).outcome == "passed" for k in keys for n in nights[start[k] :])
            worse = not unseen and other[-1] >= min(start.values())
            worse = worse and _is_worse(issue, keys, sightings[other[-1]], listed)
            word = "was there before, and shows" if unseen else "new"
            yield Finding(
                kind="notice" if unseen else "fault gained",
                text=f"{summary}: {word} in {since}; its checks before: {counts}",
                regression=passed or worse,
                subject=name,
                since=since,
                checks=keys,
            )
        elif other[-1] >= accepted.start(name):
            fixed = bool(outcomes["passed"]) if unseen is None else not unseen
            word = "fixed" if fixed else "no longer seen, but not known to be fixed"
            yield Finding(
                kind="fault lost" if fixed else "notice",
                text=f"{summary}: {word} in {since}; its checks now: {counts}",
                subject=name,
                since=since,
                checks=[key for key in keys if without.state(key).outcome == "passed"],
            )


def _is_listed_for(issue: Issue | None, night: Night) -> bool | None:
    """Whether the issue's range includes that TE. None if unknown, as for a site's own issue."""
    try:
        return within(issue.te, night.setting.stack.get("TE", "none")) if issue else None
    except InvalidVersion:
        return None


def _is_worse(
    issue: Issue | None, keys: list[str], before: dict[str, Sighting], listed: dict[str, Issue]
) -> bool:
    """Whether a check now meets a worse issue than before, such as a wrong result for a crash."""
    if not issue or issue.effect not in SERIOUS:
        return False
    earlier = ([n for n, (_, met) in before.items() if key in met] for key in keys)
    return any(
        names and all(n in listed and listed[n].rank[0] > issue.rank[0] for n in names)
        for names in earlier
    )


def _sightings(night: Night, listed: dict[str, Issue]) -> dict[str, Sighting]:
    """By each issue's id or, if it has none, by its summary."""
    summaries: dict[str, str] = {}
    checks: dict[str, list[str]] = defaultdict(list)
    for key, state in zip(night.positions, night.states, strict=True):
        if state.outcome == "xfailed" and (worst := _REASON.fullmatch(state.message)):
            summaries[worst[2] or worst[1]] = worst[1]
            for name in dict.fromkeys([worst[2] or worst[1], *state.known_issues]):
                checks[name].append(key)
    return {
        name: (listed[name].summary if name in listed else summaries.get(name, name), keys)
        for name, keys in checks.items()
    }

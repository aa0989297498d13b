"""`--accept=[NAME@]WHEN`: the reports before that one no longer count against later ones."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timezone
from pathlib import Path

from te_conformance.report.changes import Finding
from te_conformance.report.nights import Night
from te_conformance.spec.patterns import names_a_check


@dataclass(frozen=True)
class Acceptance:
    pattern: str
    night: int

    def covers(self, name: str) -> bool:
        return names_a_check(self.pattern, name)


class Accepted:
    def __init__(self, values: Sequence[str], nights: Sequence[Night]) -> None:
        self.nights = nights
        self.acceptances = [self._parse(value) for value in values]

    def start(self, *names: str) -> int:
        """The first night that counts for something with these names."""
        return max((a.night for a in self.acceptances if any(map(a.covers, names))), default=0)

    def last_known(self, knows: Callable[[int], bool], *names: str) -> int:
        """Like `start`. If the accepted run ended early, the last earlier result is used."""
        return next((night for night in range(self.start(*names), 0, -1) if knows(night)), 0)

    def start_of_check(self, key: str, *names: str) -> int:
        nights = self.nights
        return self.last_known(
            lambda i: nights[i].finished or key in nights[i].positions, key, *names
        )

    def findings(self) -> list[Finding]:
        return [
            Finding(
                kind="accepted",
                text=f"{'everything' if a.pattern == '*' else a.pattern} as it was in {name}",
                subject=a.pattern,
                since=name,
            )
            for a in self.acceptances
            if a.night
            for name in [self.nights[a.night].name]
        ]

    def _parse(self, value: str) -> Acceptance:
        paths = {Path(night.name).resolve(): index for index, night in enumerate(self.nights)}
        pattern, _, when = (
            ("", "", value) if Path(value).resolve() in paths else value.partition("@")
        )
        pattern, when = (pattern, when) if when else ("", pattern)
        if when and (path := Path(when).resolve()) in paths:
            return Acceptance(pattern or "*", paths[path])
        try:
            return Acceptance(pattern or "*", self._last_by(when))
        except ValueError as error:
            raise ArgumentTypeError(f"--accept={value}: {error}") from None

    def _last_by(self, when: str) -> int:
        starts: Sequence[date] = [night.setting.started for night in self.nights]
        if not re.match(r"\d{4}-\d\d-\d\d", when):
            raise ValueError(f"{when!r} is neither one of the reports nor a date like 2026-03-31")
        time = datetime.fromisoformat(when.replace("Z", "+00:00"))
        until: date = time if time.tzinfo else time.replace(tzinfo=timezone.utc)
        if len(when) == len("2026-03-31"):
            starts, until = [night.setting.started.date() for night in self.nights], time.date()
        if until > max(starts):
            raise ValueError(
                "that is after the newest report, and would accept what is yet to come"
            )
        return max((index for index, start in enumerate(starts) if start <= until), default=0)

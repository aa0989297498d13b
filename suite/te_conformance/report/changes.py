"""What `compare` found. `--json` prints this."""

from typing import Literal

from pydantic import AwareDatetime, Field

from te_conformance.store.files import Strict

Kind = Literal[
    "order",
    "not comparable",
    "accepted",
    "ending",
    "fault gained",
    "fault lost",
    "outcome",
    "error",
    "slower",
    "faster",
    "memory",
    "notice",
]


class Finding(Strict):
    kind: Kind
    text: str
    regression: bool = False
    subject: str | None = None
    """A check, a timing or a known issue."""
    since: str | None = None
    """The report in which it began."""
    ratio: float | None = None
    """Of times, or of peak memory: now over before."""
    checks: list[str] = Field(default_factory=list)
    """Those that the text only counts."""


class Report(Strict):
    name: str
    started: AwareDatetime
    status: str
    changed: dict[str, tuple[str | None, str | None]]
    """The stack's facts that differ from the previous report's: before and after."""


class Trend(Strict):
    key: str
    verdict: Literal["steady", "slower", "faster", "not compared"]
    text: str
    ms: list[float | None]
    """One for each report: None where it has no comparable timing."""


class Changes(Strict):
    format: Literal["te-conformance comparison"] = "te-conformance comparison"
    version: Literal[1] = 1
    reports: list[Report]
    """The last one is judged."""
    findings: list[Finding]
    timings: list[Trend]

    @property
    def regressions(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.regression]


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"

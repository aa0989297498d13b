"""Whether a known issue is present here, and so excuses a failure. Its script decides."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from te_conformance.known_issues.running import Scripts
from te_conformance.known_issues.stacks import Stack
from te_conformance.store.known_issues import Issue
from te_conformance.store.results import Evidence, Excuse


class Standing(NamedTuple):
    """Whether a bug is in the installed TE, and how that is known."""

    present: bool
    said: str = ""
    """By its script."""
    undecided: str = ""
    """Why no script decided, so that its range did."""
    regression: str = ""
    """Says that it is back after its fix. It then excuses nothing."""


class Excuses:
    def __init__(self, issues: Iterable[Issue], stack: Stack, scripts: Scripts) -> None:
        self.stack, self.scripts = stack, scripts
        self.issues = [
            stack.narrowed(issue)
            for issue in issues
            if stack.has(issue) or (stack.admits(issue) and issue.script and not _by_range(issue))
        ]
        """All that may be here, whatever the version of TE says."""
        self.standings: dict[str, Standing] = {}

    def standing(self, issue: Issue) -> Standing:
        """Whether the bug is present. Its script runs only on the first call."""
        if issue.heading not in self.standings:
            self.standings[issue.heading] = self._examine(issue)
        return self.standings[issue.heading]

    def present_among(self, issues: Sequence[Issue]) -> list[Issue]:
        """The issues that are present. Unlisted ones are tried only if no listed one is."""
        for listed in (True, False):
            tried = [issue for issue in issues if self.stack.may_have(issue) == listed]
            standings = [(issue, self.standing(issue)) for issue in tried]
            if present := [i for i, s in standings if s.present and not s.regression]:
                return present
        return []

    def remarks(self, resembled: Iterable[Issue]) -> list[str]:
        """Why issues with these symptoms did not excuse a failure."""
        lines = []
        for issue in resembled:
            standing = self.standing(issue)
            if standing.regression:
                lines.append(f"A regression: {standing.regression}: {standing.said}")
            elif not standing.present and self.stack.has(issue):
                lines.append(f"It is not {issue.id}, whose script finds that bug gone here.")
        return list(dict.fromkeys(lines))

    def recorded(self, met: Iterable[Issue], evidence: Evidence) -> str:
        """Adds the issues to the check's evidence, and returns the summary of the worst."""
        ranked = sorted({issue.heading: issue for issue in met}.values(), key=lambda i: i.rank)
        evidence.known_issues[:] = [
            Excuse(id=issue.id, notice=self.standing(issue).undecided)
            for issue in ranked
            if issue.id
        ]
        return ranked[0].summary

    def _examine(self, issue: Issue) -> Standing:
        if not issue.script:
            return Standing(self.stack.has(issue))
        if why := _by_range(issue):
            return Standing(self.stack.has(issue), undecided=why)
        verdict = self.scripts.run(issue.script, self.stack.has(issue))
        if verdict.state == "broke":
            why = f"its script cannot run here: {verdict.said}"
            return Standing(self.stack.may_have(issue), undecided=why)
        shows = verdict.state == "shows"
        if not shows and issue.only_on_gpu and issue.evidence != "gpu":
            why = "its script finds nothing, but has never been seen to show the bug"
            return Standing(self.stack.has(issue), undecided=why)
        if shows and (fix := self.stack.earlier_fix(issue)):
            regression = f"TE {fix} fixed {issue.id}, and its script shows it again"
            return Standing(True, verdict.said, regression=regression)
        return Standing(shows, verdict.said)


def _by_range(issue: Issue) -> str:
    if issue.fatal:
        return "its script could kill the process or its CUDA context"
    return "it shows only now and then, so no script can rule it out" * issue.race

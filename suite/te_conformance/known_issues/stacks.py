"""What the version numbers say of a known issue."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from packaging.version import Version

from te_conformance.machine.capabilities import SUPPORTED
from te_conformance.store.known_issues import Issue, neighbours, within

OLDEST, NEWEST = SUPPORTED["TE"]


@dataclass(frozen=True)
class Stack:
    """The versions that known issues depend on. None is one that is absent or unknown."""

    te: str | None
    torch: str | None = None
    capability: str | None = None
    simulated: bool = False
    cublas: str | None = None

    def has(self, issue: Issue) -> bool:
        """Whether the issue's version ranges include this stack."""
        return self.admits(issue) and within(issue.te, self.te)

    def may_have(self, issue: Issue) -> bool:
        """Like `has`, but also true for a development build of the release that fixes it."""
        return self.admits(issue) and self.is_near(issue.te)

    def admits(self, issue: Issue) -> bool:
        """Whether some TE could have it on this machine."""
        here = within(issue.torch, self.torch) and within(issue.capability, self.capability)
        return here and bool(self.te or not issue.te) and not (issue.only_on_gpu and self.simulated)

    def is_near(self, wanted: str | None) -> bool:
        return any(within(wanted, te) for te in (neighbours(self.te) if self.te else [None]))

    def earlier_fix(self, issue: Issue) -> str | None:
        """The release that fixed it, if this TE is that one or a later one."""
        if not (issue.te and self.te) or self.is_near(issue.te):
            return None
        affected = [release for release in _releases(issue.te) if within(issue.te, release)]
        earlier = [release for release in affected if Version(release) < Version(self.te)]
        return (fixed_in(issue.te, earlier[-1]) or self.te) if earlier else None

    def narrowed(self, issue: Issue) -> Issue:
        """A copy of the issue with only the matches that apply to this TE."""
        return issue.model_copy(update={"match": [m for m in issue.match if self.is_near(m.te)]})

    def listed(self, issues: Iterable[Issue]) -> list[Issue]:
        return [self.narrowed(issue) for issue in issues if self.has(issue)]


def fixed_in(affected: str, te: str | None = None) -> str | None:
    """The first release outside the range after `te`, or after the last that is inside it."""
    releases = _releases(affected)
    inside = [te] if te else [release for release in releases if within(affected, release)]
    later = [r for r in releases if inside and Version(r) > Version(inside[-1])]
    return next((release for release in later if not within(affected, release)), None)


def _releases(affected: str) -> list[str]:
    known = [f"{NEWEST[0]}.{minor}" for minor in range(NEWEST[1] + 1)]
    return sorted({"0", *known, *re.findall(r"\d+(?:\.\d+)*", affected)}, key=Version)

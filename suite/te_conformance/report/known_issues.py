"""Describes known issues to the people who have them."""

import re

from packaging.version import Version

from te_conformance.machine.capabilities import SUPPORTED, dotted
from te_conformance.store.known_issues import Issue, within

OLDEST, NEWEST = SUPPORTED["TE"]


def paragraph(issue: Issue, te: str | None) -> list[str]:
    facts = {
        "applies to": ", ".join(issue.ranges),
        "affects": issue.affects,
        "harm": harm(issue),
        "workaround": issue.workaround,
        "fixed in": issue.te and fixed_in(issue.te, te),
        "evidence": evidence(issue),
        "link": issue.link,
    }
    return [issue.heading, *(f"  {name}: {text}" for name, text in facts.items() if text)]


def fixed_in(affected: str, te: str | None = None) -> str:
    """The first release outside the range after `te`, or after the last that is inside it."""
    known = [f"{NEWEST[0]}.{minor}" for minor in range(NEWEST[1] + 1)]
    releases = sorted({"0", *known, *re.findall(r"\d+(?:\.\d+)*", affected)}, key=Version)
    inside = [te] if te else [release for release in releases if within(affected, release)]
    later = [r for r in releases if inside and Version(r) > Version(inside[-1])]
    return next((r for r in later if not within(affected, r)), f"no release up to {dotted(NEWEST)}")


def harm(issue: Issue) -> str:
    if issue.fatal:
        return "can kill the process or its CUDA context"
    return "costs time, but changes no result" if issue.harmless else ""


def evidence(issue: Issue) -> str:
    return "seen on real kernels" if issue.seen_on_gpu else "not seen on real kernels"

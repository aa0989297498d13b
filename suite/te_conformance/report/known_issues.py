"""Describes known issues to the people who have them."""

from te_conformance.known_issues.stacks import NEWEST, fixed_in
from te_conformance.machine.capabilities import dotted
from te_conformance.store.known_issues import Effect, Issue

EFFECTS: dict[Effect | None, str] = {
    "wrong": "silently wrong",
    "nan": "NaN",
    "crash": "crash",
    "memory": "memory",
    "time": "time",
    "design": "by design",
    None: "not stated",
}
_EVIDENCE = {
    "python": "run on TE's Python, over a stand-in for its kernels; not seen on a GPU",
    "kernels": "read from TE's kernels, or from what cuBLAS accepts; not seen on a GPU",
    "gpu": "seen on a GPU",
    None: "",
}


def line(issue: Issue) -> str:
    only = f" (compute capability {issue.capability})" * bool(issue.capability)
    return f"{EFFECTS[issue.effect]:15} {issue.heading}{only}"


def paragraph(issue: Issue) -> list[str]:
    unreached = "no setting reaches it" * bool(issue.source)
    facts = [
        ("effect", EFFECTS[issue.effect] + "; it can kill the process" * issue.fatal),
        ("applies to", ", ".join(issue.ranges)),
        ("fixed in", issue.te and fix(issue.te)),
        ("affects", issue.affects),
        ("workaround", issue.workaround),
        ("Megatron", issue.megatron or unreached),
        ("Accelerate", issue.accelerate or unreached),
        *(("error", error) for error in issue.errors),
        ("source", issue.source),
        ("evidence", _EVIDENCE[issue.evidence]),
        ("report", issue.link or "we found no public report" * bool(issue.source)),
        ("script", issue.script and f"te-conformance known-issues --repro {issue.id}"),
    ]
    return [issue.heading, *(f"  {name}: {text}" for name, text in facts if text)]


def fix(affected: str) -> str:
    return fixed_in(affected) or f"no release up to {dotted(NEWEST)}"

"""The answers of `te-conformance known-issues`. `--json` prints these."""

import re
from argparse import ArgumentTypeError
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Literal

from te_conformance.known_issues.excuses import Excuses, Standing
from te_conformance.known_issues.jobs import Exposure, Job
from te_conformance.known_issues.stacks import Stack, fixed_in
from te_conformance.store.known_issues import Issue, within

Change = Literal["fixed", "new", "remaining"]
Presence = Literal["present", "regression", "gone", "listed"]
"""`listed`: its range includes this TE, and no script could decide."""


@dataclass(frozen=True)
class Answer:
    issue: Issue
    change: Change | None = None
    exposure: Exposure | None = None
    here: Presence | None = None
    standing: Standing | None = None

    def fails(self, accepted: Collection[str]) -> bool:
        remains = self.exposure if self.change != "fixed" else None
        return bool(remains and remains.stops_the_job(self.issue, accepted))

    def as_json(self) -> dict[str, object]:
        issue, exposure, standing = self.issue, self.exposure, self.standing
        fields = issue.model_dump(mode="json", exclude={"match", "job", "script", "example"})
        fields["fixed_in"] = issue.te and fixed_in(issue.te)
        fields |= {"change": self.change} if self.change else {}
        fields |= {"job": exposure.state, "if": exposure.depends} if exposure else {}
        fields |= (
            {"here": self.here, "why": standing.said or standing.undecided} if standing else {}
        )
        return fields


def of_releases(issues: Iterable[Issue], te: str | None, to: str | None) -> list[Answer]:
    """The issues of one release or of an upgrade. Without a release, all issues."""
    answers = []
    for issue in sorted(issues, key=lambda issue: issue.rank):
        before, after = not te or within(issue.te, te), bool(to) and within(issue.te, to)
        if before or after:
            answers.append(Answer(issue, _change(before, after) if to else None))
    return answers


def of_a_job(issues: Iterable[Issue], job: Job, stack: Stack, to: str | None) -> list[Answer]:
    """The issues that hit or may hit the job, with the hits first."""

    def on(issue: Issue, te: str | None) -> Exposure | None:
        return job.exposure(issue, replace(stack, te=te)) if te and within(issue.te, te) else None

    answers = []
    for issue in sorted(issues, key=lambda issue: issue.rank):
        before, after = on(issue, stack.te), on(issue, to)
        if before or after:
            change = _change(bool(before), bool(after)) if to else None
            answers.append(Answer(issue, change, after or before))
    return sorted(answers, key=lambda answer: bool(answer.exposure and answer.exposure.depends))


def of_this_machine(excuses: Excuses) -> list[Answer]:
    """An issue that is neither listed for this TE nor shown by its script is left out."""
    answers = []
    for issue in sorted(excuses.issues, key=lambda issue: issue.rank):
        standing = excuses.standing(issue)
        here: Presence = "present" if standing.present else "gone"
        here = "regression" if standing.regression else here
        here = "listed" if standing.undecided or not issue.script else here
        if standing.present or excuses.stack.has(issue):
            answers.append(Answer(issue, here=here, standing=standing))
    return answers


def named(name: str, issues: Sequence[Issue]) -> Issue:
    by_id = {issue.id: issue for issue in reversed(issues) if issue.id}
    if name not in by_id:
        close = "".join(f"; did you mean {other}?" for other in get_close_matches(name, by_id, 1))
        raise ArgumentTypeError(f"there is no known issue {name!r}{close}")
    return by_id[name]


def found_by(text: str, issues: Sequence[Issue]) -> list[Issue]:
    """`text` is a whole error message or traceback, a part of one, or some words."""
    text = _plain(text)
    by_error = [
        issue
        for issue in issues
        if any(_plain(error) in text or text in _plain(error) for error in issue.errors)
    ]

    def has_the_words(issue: Issue) -> bool:
        about = [issue.heading, issue.affects, issue.megatron, issue.accelerate, *issue.errors]
        return all(word in _plain(" ".join(about)) for word in text.split())

    return by_error or list(filter(has_the_words, issues))


def _change(before: bool, after: bool) -> Change:
    return "remaining" if before and after else "fixed" if before else "new"


def _plain(message: str) -> str:
    """Logs break lines, and leave out the exception's type."""
    return " ".join(re.sub(r"\b\w+Error: (?=\S)", "", message).lower().split())

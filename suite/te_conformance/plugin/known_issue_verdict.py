"""What the verdict says of known issues: those of this TE, and those that hit the user's job."""

from argparse import ArgumentTypeError
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import pytest

from te_conformance.known_issues.answers import named
from te_conformance.known_issues.jobs import Exposure, Job
from te_conformance.known_issues.stacks import Stack
from te_conformance.plugin.known_issues import EXCUSES, LISTED
from te_conformance.plugin.models import CASES
from te_conformance.report.known_issues import EFFECTS
from te_conformance.store.known_issues import SILENT, Issue, shipped
from te_conformance.store.models import Model
from te_conformance.store.results import Check, Present

MOST_NAMED = 4


@dataclass
class Conclusion:
    lines: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    present: list[Present] = field(default_factory=list)

    def has_counted(self, check: Check) -> bool:
        """Whether the count of shipped issues covers this check. A site's issues are listed."""
        met = check.evidence.known_issues if check.outcome == "xfailed" else []
        return bool(met) and any(issue.id == met[0].id for issue in shipped())


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    try:
        for name in config.option.accept_issue if LISTED in config.stash else ():
            named(name, config.stash[LISTED])
    except ArgumentTypeError as error:
        raise pytest.UsageError(f"--accept-issue: {error}") from error


def conclude(config: pytest.Config, checks: Sequence[Check]) -> Conclusion:
    excuses, models, found = config.stash[EXCUSES], config.stash[CASES].models, Conclusion()
    stack, accepted = excuses.stack, config.option.accept_issue
    excused = [check for check in checks if check.outcome == "xfailed"]
    met = [issue for check in excused for issue in check.evidence.known_issues]
    counts = Counter(issue.id for issue in met)
    issues = [i for i in excuses.issues if i.id and (stack.may_have(i) or i.id in counts)]
    issues.sort(key=lambda issue: issue.rank)

    exposures: dict[str, Exposure] = {}
    for model in models:
        if stack.te is None:
            ask = "`te-conformance known-issues --model=FILE --te VERSION` needs none"
            found.lines.append(f"model {model.name}: known issues are not judged without TE; {ask}")
            continue
        listed = _exposures(model, issues, stack)
        gone = [i for i, e in listed if not (e.depends or excuses.standing(i).present)]
        own = [(issue, exposure) for issue, exposure in listed if issue not in gone]
        found.lines += [
            f"model {model.name} is not hit by {issue.id}, whose script finds that bug gone here"
            for issue in gone
        ]
        found.problems += _hits(model, own, accepted, failing=True)
        found.lines += [*_hits(model, own, accepted, failing=False), *_undecided(model, own)]
        exposures |= {i.heading: e for i, e in own if not e.depends or i.heading not in exposures}

    def is_here(issue: Issue) -> bool:
        standing = excuses.standings.get(issue.heading)  # An xdist worker may have run the script.
        return standing.present if standing else issue.id in counts or stack.has(issue)

    issues = list(filter(is_here, issues))
    found.present = [
        Present(
            **issue.model_dump(include={"id", "title", "effect", "workaround", "link"}),
            checks=counts[issue.id or ""],
            job=str(exposures.get(issue.heading, "")),
        )
        for issue in issues
    ]
    if stack.te:
        which = f" ({', '.join(counts)})" * (0 < len(counts) <= MOST_NAMED)
        found.lines.append(
            f"known issues: this TE has {len(issues)}, and {len(excused)} check(s) met "
            f"{len(counts)} of them{which}; `te-conformance known-issues` lists them"
        )
        found.lines += [] if models else _reached_by_trainers(issues)
    asked = (i for i in issues if i.heading in exposures and i.heading in excuses.standings)
    notices = {issue.id: excuses.standings[issue.heading].undecided for issue in asked}
    for name, why in (notices | {issue.id: issue.notice for issue in met}).items():
        found.lines += [f"notice (1): {name} goes by its range, because {why}"] * bool(why)
    return found


def _exposures(model: Model, issues: list[Issue], stack: Stack) -> list[tuple[Issue, Exposure]]:
    job, seen = Job(model), model.observed
    stack = replace(stack, cublas=seen.cublas if seen else None)
    return [(issue, found) for issue in issues if (found := job.exposure(issue, stack))]


def _hits(
    model: Model, exposures: list[tuple[Issue, Exposure]], accepted: list[str], failing: bool
) -> Iterator[str]:
    for issue, exposure in ((i, e) for i, e in exposures if e.state == "hits"):
        hit = f"is hit by {issue.heading} ({EFFECTS[issue.effect]})"
        fails = exposure.stops_the_job(issue, accepted)
        if fails and failing:
            way_out = f"Workaround: {issue.workaround}. Or add --accept-issue={issue.id}"
            yield f"--model: {model.name} {hit}. {way_out}"
        elif not (fails or failing):
            yield f"model {model.name} {hit}{', which is accepted' * (issue.id in accepted)}"


def _undecided(model: Model, exposures: list[tuple[Issue, Exposure]]) -> Iterator[str]:
    possible = [issue for issue, exposure in exposures if exposure.depends]
    if possible:
        silent = [issue.id or "" for issue in possible if issue.effect in SILENT][:MOST_NAMED]
        among = f", among them {', '.join(silent)}" * bool(silent)
        yield (
            f"model {model.name}: {len(possible)} known issue(s) may hit it{among}; "
            "`te-conformance known-issues --model=FILE` says what that depends on"
        )
    elif not exposures:
        yield f"model {model.name}: no known issue hits it"


def _reached_by_trainers(issues: Sequence[Issue]) -> Iterator[str]:
    silent = [issue for issue in issues if issue.effect in SILENT]
    for trainer in ("Megatron", "Accelerate"):
        if names := [issue.id or "" for issue in silent if getattr(issue, trainer.lower())]:
            yield f"silent bugs that {trainer}'s settings reach: {', '.join(names)}"

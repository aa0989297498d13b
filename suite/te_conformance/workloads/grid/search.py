"""Runs a row of the grid, and says what of it fails.

A failure is shrunk to the fewest options. A row that is listed as unsupported, or that meets a
known issue, is run again without the options to blame, so that these hide nothing else.
"""

import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from te_conformance.judge.measure import SHOWN, Measure
from te_conformance.known_issues.excuses import Excuses
from te_conformance.machine.detection import cuda_error
from te_conformance.spec.grid import Row
from te_conformance.spec.options import OPTIONS
from te_conformance.store.known_issues import Issue, Match
from te_conformance.store.unsupported import Unsupported
from te_conformance.targets.base import Declined, Missing, Parts
from te_conformance.workloads.grid.pairs import judge_repeat, judge_row

SHOWN_FRAMES = 3

Met = tuple[Issue, list[str]]
"""A known issue, and the options of a row that lead to it."""


@dataclass(frozen=True)
class Trial:
    failures: list[str]
    refusal: str | None = None
    """Why it cannot run, if that is listed as unsupported or TE has no backend for it."""
    raised: bool = False


@dataclass
class Findings:
    measures: list[Measure] = field(default_factory=list)
    failure: str | None = None
    known: list[Issue] = field(default_factory=list)
    excused: list[str] = field(default_factory=list)
    """The failures that the known issues explain."""
    refusals: list[str] = field(default_factory=list)


class Search:
    def __init__(
        self, target: Parts, seed: int, excuses: Excuses, unsupported: Unsupported
    ) -> None:
        self.target, self.seed, self.excuses, self.unsupported = target, seed, excuses, unsupported
        self.trials: dict[Row, Trial] = {}
        self.repeats: dict[Row, list[Measure]] = {}
        self.matches: dict[Row, list[tuple[Issue, Match, list[str]]]] = {}
        self.smallest: list[Row] = []
        """Of earlier failures and refusals, which later rows are likely to repeat."""

    def examine(self, row: Row) -> Findings:
        findings, rows = Findings(), [row]
        if not self._fatal(row):  # Never from the cache, so that a second attempt is one.
            self.trials[row] = self._run(row, findings.measures)
        for current in rows:
            culprits = [names for names in self._explain(current, findings) if names]
            if findings.failure:
                break
            # Any pair without all of a bug's options is in one of these.
            for end in (0, -1):
                rest = current.without([names[end] for names in culprits])
                if rest not in rows and not rest.problem():
                    rows.append(rest)
        return findings

    def _explain(self, row: Row, findings: Findings) -> Iterator[list[str]]:
        """Yields the options that are to blame, for each reason why the row did not pass."""
        met = self._fatal(row) or self._known(row)
        for issue, names in met:
            findings.known.append(issue)
            yield [] if issue.harmless else names
        if self._fatal(row):
            return
        trial = self._trial(row)
        if trial.refusal:
            findings.refusals.append(trial.refusal)
            yield list(self._shrunk(row, lambda other: self._trial(other) == trial).options)
        elif not self._unexplained(row):
            findings.excused += trial.failures
        elif not trial.raised and (unrepeated := self._unrepeated(row)):
            findings.measures += unrepeated
            alone = f"The plain run: --row={row.plain}"
            findings.failure = _listed(list(map(str, unrepeated)), alone)
        else:
            smallest = self._shrunk(row, lambda other: bool(self._unexplained(other)))
            alone = f"The fewest options that still fail: --row={smallest}"
            resembled = (i for f in self._unexplained(row) for i, _ in self._resembled(row, f))
            remarks = self.excuses.remarks(resembled)
            findings.failure = _listed(self._unexplained(smallest), *remarks, alone)

    def _unrepeated(self, row: Row) -> list[Measure]:
        """No option is to blame for a difference that the plain run shows by itself."""
        if row.plain not in self.repeats:
            self.repeats[row.plain] = judge_repeat(self.target, row.plain, self.seed)
        return [measure for measure in self.repeats[row.plain] if not measure.passed]

    def _shrunk(self, row: Row, still_fails: Callable[[Row], bool]) -> Row:
        def fails(other: Row) -> bool:
            return not (other.problem() or self._fatal(other)) and still_fails(other)

        guesses = (
            row.only(g) for g in [(), *(s.options for s in self.smallest)] if row.names >= set(g)
        )
        row = next(filter(fails, guesses), row)
        row = row.only(row.names) if fails(row.only(row.names)) else row
        for name in sorted(row.options, key=lambda name: not OPTIONS[name].implies):
            smaller = row.only(set(row.options) - {name})
            row = smaller if fails(smaller) else row
        self.smallest.append(row)
        return row

    def _matches(self, row: Row) -> list[tuple[Issue, Match, list[str]]]:
        """The known issues that match the row, each with the options by which it does."""
        if row not in self.matches:
            names = [option.name for option in row.chosen]
            self.matches[row] = [
                (issue, match, culprits)
                for issue in self.excuses.issues
                for match in issue.match
                if (culprits := match.culprits(row.module, row.recipe, names)) is not None
            ]
        return self.matches[row]

    def _fatal(self, row: Row) -> list[Met]:
        return [(issue, names) for issue, _, names in self._matches(row) if issue.fatal]

    def _resembled(self, row: Row, failure: str) -> list[Met]:
        return [(i, names) for i, match, names in self._matches(row) if match.shows_in(failure)]

    def _explaining(self, row: Row, failure: str) -> list[Met]:
        resembled = self._resembled(row, failure)
        present = self.excuses.present_among([issue for issue, _ in resembled])
        return [(issue, names) for issue, names in resembled if issue in present]

    def _known(self, row: Row) -> list[Met]:
        met = (each for f in self._trial(row).failures for each in self._explaining(row, f))
        return list({(issue.heading, *names): (issue, names) for issue, names in met}.values())

    def _unexplained(self, row: Row) -> list[str]:
        return [f for f in self._trial(row).failures if not self._explaining(row, f)]

    def _trial(self, row: Row) -> Trial:
        if row not in self.trials:
            self.trials[row] = self._run(row, [])
        return self.trials[row]

    def _run(self, row: Row, measures: list[Measure]) -> Trial:
        try:
            measures += judge_row(self.target, row, self.seed)
        except Declined as error:
            return Trial([], refusal=str(error))
        except Missing as error:
            if self.unsupported.lacks(error.name):
                return Trial([], refusal=str(error))
            return Trial([str(error)], raised=True)
        except Exception as error:
            # The probe also clears an error that TE left set, which would fail the next run.
            if self.target.device.type == "cuda" and cuda_error():
                raise
            text = f"{type(error).__name__}: {error}"
            if self.unsupported.refuses(row, text):
                return Trial([], refusal=f"TE refuses it: {error}")
            frames = traceback.extract_tb(error.__traceback__)[-SHOWN_FRAMES:]
            places = (
                f"  in {f.name} ({Path(f.filename).name}:{f.lineno})" for f in reversed(frames)
            )
            return Trial(["\n".join([text, *places]), *_missed(measures)], raised=True)
        return Trial(_missed(measures))


def _missed(measures: list[Measure]) -> list[str]:
    return [str(measure) for measure in measures if not measure.passed]


def _listed(failures: list[str], *ending: str) -> str:
    more = [f"and {len(failures) - SHOWN} more"] * (len(failures) > SHOWN)
    return "\n".join([*failures[:SHOWN], *more, *ending])

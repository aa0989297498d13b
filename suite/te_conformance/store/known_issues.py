"""The known-issues file: TE's bugs, the jobs that meet them, and the checks that they fail."""

import re
from collections import Counter
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Annotated, Literal, get_args

from packaging.specifiers import SpecifierSet
from packaging.version import Version
from pydantic import AfterValidator, Field, model_validator

from te_conformance.paths import PACKAGE
from te_conformance.spec import RECIPES
from te_conformance.spec.patterns import matching, names_a_check
from te_conformance.store import files
from te_conformance.store.files import BadFile, Strict

SHIPPED = PACKAGE / "known_issues"

Effect = Literal["wrong", "nan", "crash", "memory", "time", "design"]
"""The worst first."""
SILENT, SERIOUS = ("wrong", "nan"), ("wrong", "nan", "crash")
_APART = re.compile(r"step (\d), [\s\S]*?(?:from the plain run: got|the two runs are) ([^\s,]+)")


def _regular_expression(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from error


def _recipe(name: str) -> str:
    if name not in ("bf16", *RECIPES):
        raise ValueError(f"unknown recipe {name!r}; choose from bf16, {', '.join(RECIPES)}")
    return name


Text = Annotated[str, Field(min_length=1)]
Slug = Annotated[str, Field(pattern=r"^[a-z0-9]+(-[a-z0-9]+)*$")]
Expression = Annotated[str, AfterValidator(_regular_expression)]
Versions = Annotated[Text, AfterValidator(lambda text: str(SpecifierSet(text)))]


class Scope(Strict):
    """Checks by their name, or else rows of the grid."""

    te: Versions | None = None
    check: Text | None = None
    """A check's name with its parameters, where `*` stands for anything."""
    excluding: Text | None = None
    modules: list[Text] = Field(default_factory=list)
    recipes: list[Annotated[str, AfterValidator(_recipe)]] = Field(default_factory=list)
    options: list[Text] = Field(default_factory=list)
    """Globs joined by `|`. Each entry must match an option of the row, or none after a `!`."""

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> "Scope":
        if self.check and self.in_grid:
            raise ValueError("give either `check`, or `modules`, `recipes` and `options`")
        if self.excluding and not self.check:
            raise ValueError("`excluding` needs `check`")
        return self

    @property
    def in_grid(self) -> bool:
        return bool(self.modules or self.recipes or self.options)

    def covers(self, name: str) -> bool:
        """Whether `check` matches this name."""
        is_excluded = names_a_check(self.excluding or "", name)
        return names_a_check(self.check or "", name) and not is_excluded

    def culprits(self, module: str, recipe: str, options: Collection[str]) -> list[str] | None:
        """The options by which a row of the grid matches, or None if it does not."""
        if self.check or module not in (self.modules or [module]):
            return None
        if recipe not in (self.recipes or [recipe]):
            return None
        matched: set[str] = set()
        for entry in self.options:
            found = matching(entry.removeprefix("!"), options)
            if bool(found) == entry.startswith("!"):
                return None
            matched |= found
        return [option for option in options if option in matched]


class Match(Scope):
    """Where a bug shows. Its `te` narrows the issue's range."""

    symptom: Expression = ""
    """Searched in the failure's text. Other failures are still reported."""
    most_apart: Annotated[list[float], Field(min_length=3, max_length=3)] | None = None
    """For each step of a row, how far the bug can move a tensor, as a share of its norm."""

    @model_validator(mode="after")
    def _is_not_empty(self) -> "Match":
        if not (self.check or self.in_grid or self.symptom):
            raise ValueError("an empty match would hide every failure of the grid")
        return self

    def shows_in(self, failure: str) -> bool:
        apart = self.most_apart and _APART.match(failure)
        near = not (self.most_apart and apart) or float(apart[2]) <= self.most_apart[int(apart[1])]
        return near and bool(re.search(self.symptom, failure))


class Condition(Strict):
    """What a job must do to meet a bug."""

    uses: list[Text] = Field(min_length=1)
    """The module or function, and then words of `known_issues/words.py`, written like `options`."""
    depends: str = Field("", alias="if")
    """What else it takes that no capture can see, such as a value of the data."""
    te: Versions | None = None
    capability: Versions | None = None
    cublas: Versions | None = None


class _Circumstances(Strict):
    te: Versions | None = None
    torch: Versions | None = None
    capability: Versions | None = None
    """The GPU's compute capability."""
    fatal: bool = False
    """Whether it kills the process or its CUDA context, so that the check must not run."""
    link: str | None = None


class Issue(_Circumstances):
    id: Slug | None
    """None only from version 1: TOML cannot say it."""
    title: Text
    effect: Effect | None = None
    affects: str = ""
    workaround: str = ""
    race: bool = False
    """Whether it shows only now and then, so that no script can rule it out."""
    only_on_gpu: bool = False
    """Whether it is in kernels that simulated TE replaces with sound ones."""
    evidence: Literal["python", "kernels", "gpu"] | None = None
    source: str = ""
    errors: list[Text] = Field(default_factory=list)
    """The parts of its error messages that never vary."""
    megatron: str = ""
    accelerate: str = ""
    """The settings of these trainers that reach it."""
    script: Path | None = None
    example: Text | None = None
    """The full name of a check, or a row of the grid, that shows it."""
    job: list[Condition] = Field(default_factory=list)
    match: list[Match] = Field(default_factory=list)

    @model_validator(mode="after")
    def _shows_somewhere(self) -> "Issue":
        if not (self.match or self.job):
            raise ValueError("it needs at least one `match` or `job`")
        return self

    @property
    def heading(self) -> str:
        return f"{self.id}: {self.title}" if self.id else self.title

    @property
    def ranges(self) -> list[str]:
        ranges = {"TE": self.te, "torch": self.torch, "compute capability": self.capability}
        return [f"{name} {wanted}" for name, wanted in ranges.items() if wanted]

    @property
    def summary(self) -> str:
        """One line, for the outcome of a check."""
        details = ", ".join([*self.ranges, *filter(None, [self.link])])
        return f"{self.heading} ({details})" if details else self.heading

    @property
    def harmless(self) -> bool:
        return self.effect == "time"

    @property
    def rank(self) -> tuple[int, bool, str]:
        """Sorts the worst first. An effect that a site does not state may be as bad as a crash."""
        worse = get_args(Effect).index(self.effect or "crash")
        return worse, not (self.megatron or self.accelerate), self.heading


class _Earlier(_Circumstances):
    in_kernels: bool = False
    seen_on_gpu: bool = False

    def _issue(self, **fields: object) -> Issue:
        evidence = "gpu" if self.seen_on_gpu else "kernels" if self.in_kernels else None
        shared = self.model_dump(include=set(_Circumstances.model_fields))
        renamed = {"only_on_gpu": self.in_kernels, "evidence": evidence}
        return Issue.model_validate(shared | renamed | fields)


class _Issue1(_Earlier):
    """One pattern, and a symptom that is plain text."""

    check: Text
    excluding: Text | None = None
    reason: Text
    symptom: str = ""

    def upgraded(self) -> Issue:
        match = Match(check=self.check, excluding=self.excluding, symptom=re.escape(self.symptom))
        return self._issue(id=None, title=self.reason, match=[match])


class _Issue2(_Earlier):
    id: Slug
    title: Text
    affects: str = ""
    workaround: str = ""
    harmless: bool = False
    example: Text | None = None
    match: list[Match] = Field(min_length=1)

    def upgraded(self) -> Issue:
        kept = self.model_dump(include={"id", "title", "affects", "workaround", "example", "match"})
        return self._issue(effect="time" if self.harmless else None, **kept)


class _Version1(Strict):
    version: Literal[1]
    issue: list[_Issue1] = Field(default_factory=list)


class _Version2(Strict):
    version: Literal[2]
    issue: list[_Issue2] = Field(default_factory=list)


class KnownIssues(Strict):
    version: Literal[1, 2, 3]
    issue: list[Issue] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, data: object) -> object:
        if isinstance(data, dict) and data.get("version") in (1, 2):
            earlier = (_Version1 if data["version"] == 1 else _Version2).model_validate(data)
            return data | {"issue": [issue.upgraded() for issue in earlier.issue]}
        return data

    @model_validator(mode="after")
    def _has_unique_ids(self) -> "KnownIssues":
        for name, count in Counter(issue.id for issue in self.issue).items():
            if name and count > 1:
                raise ValueError(f"the id {name!r} appears twice")
        return self


def within(wanted: str | None, version: str | None) -> bool:
    """An absent range includes every version. A development build counts as its release."""
    return not wanted or bool(version and Version(version).base_version in SpecifierSet(wanted))


def neighbours(version: str) -> list[str]:
    """A development build lies between two releases, and may be like either."""
    parsed = Version(version)
    between = parsed.is_prerelease and parsed.minor and not parsed.micro
    return [version, *[f"{parsed.major}.{parsed.minor - 1}"] * bool(between)]


def load(path: Path) -> list[Issue]:
    """A script's path is relative to the file."""
    issues = files.read(path, KnownIssues, files.parse_toml).issue
    scripts = [issue.script and (path.parent / issue.script).resolve() for issue in issues]
    for script in (script for script in scripts if script and not script.is_file()):
        raise BadFile(path, f"there is no script {script}")
    return [i.model_copy(update={"script": s}) for i, s in zip(issues, scripts, strict=True)]


@cache
def shipped() -> tuple[Issue, ...]:
    """The issues that come with the package, each with the script that is named after it."""
    return tuple(
        issue.model_copy(update={"script": SHIPPED / "scripts" / f"{issue.id}.py"})
        for path in sorted(SHIPPED.glob("*.toml"))
        for issue in load(path)
    )

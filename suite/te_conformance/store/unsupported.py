"""The table of what Transformer Engine lacks or refuses. Nothing else may skip a check of it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.version import Version
from pydantic import Field, model_validator

from te_conformance.machine.capabilities import SUPPORTED, dotted
from te_conformance.paths import PACKAGE
from te_conformance.spec.grid import Row
from te_conformance.store import files
from te_conformance.store.files import Strict
from te_conformance.store.known_issues import Expression, Scope, Text, Versions, neighbours, within

SHIPPED = PACKAGE / "unsupported.toml"
NEWEST = SUPPORTED["TE"][1]


class Entry(Scope):
    """Without a check, modules, recipes or options, it applies to every check."""

    lacks: list[Text] = Field(default_factory=list)
    """Such as `ops.GroupedLinear`, `Linear(name)` and `Linear.forward(fp8_grad)`."""
    message: Expression = ""
    """Searched in the exception with which TE refuses."""
    capability: Versions | None = None
    cuda: Versions | None = None

    @model_validator(mode="after")
    def _names_one_thing(self) -> "Entry":
        if bool(self.lacks) == bool(self.message):
            raise ValueError("give either `lacks` or `message`")
        if self.lacks and (self.check or self.in_grid):
            raise ValueError("`lacks` holds for every check, so it takes no check or options")
        if self.message and re.search(self.message, ""):
            raise ValueError("this `message` matches any error, and would hide every crash")
        return self

    def covers_row(self, row: Row) -> bool:
        return self.culprits(row.module, row.recipe, row.names) is not None

    def covers_check(self, name: str) -> bool:
        return self.covers(name) if self.check else not self.in_grid


class _File(Strict):
    version: Literal[1]
    unsupported: list[Entry] = Field(default_factory=list)


@dataclass(frozen=True)
class Unsupported:
    """The entries that apply to one installation."""

    entries: tuple[Entry, ...] = ()

    @staticmethod
    def of(
        entries: Iterable[Entry], te: str, capability: str | None = None, cuda: str | None = None
    ) -> "Unsupported":
        def applies(entry: Entry) -> bool:
            here = within(entry.capability, capability) and within(entry.cuda, cuda)
            return here and any(within(entry.te, release) for release in _may_be_like(te))

        return Unsupported(tuple(filter(applies, entries)))

    def lacks(self, name: str) -> bool:
        return any(name in entry.lacks for entry in self.entries)

    def refusals(self, where: Row | str) -> list[Entry]:
        """The entries for a row of the grid, or for a check by its name."""
        return [
            entry
            for entry in self.entries
            if entry.message
            and (entry.covers_row(where) if isinstance(where, Row) else entry.covers_check(where))
        ]

    def refuses(self, where: Row | str, error: str) -> bool:
        return any(re.search(entry.message, error) for entry in self.refusals(where))


def load(path: Path) -> list[Entry]:
    return files.read(path, _File, files.parse_toml).unsupported


def _may_be_like(te: str) -> list[str]:
    """A release that is newer than we know is treated as the newest known one."""
    return neighbours(te) + [dotted(NEWEST)] * (Version(te).release[:2] > NEWEST)

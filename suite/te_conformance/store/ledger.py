"""The ledger's two files: what passing checks gave TE, and why the rest is left out."""

from typing import Annotated, Literal

from pydantic import Field

from te_conformance.paths import PACKAGE
from te_conformance.store import files
from te_conformance.store.files import Strict

CHECKED = PACKAGE / "ledger" / "checked.json"
LEFT_OUT = PACKAGE / "ledger" / "left_out.toml"

Release = tuple[int, ...]


class Checked(Strict):
    version: Literal[1]
    entries: dict[str, Annotated[str, Field(pattern=r"^\d+\.\d+( \d+\.\d+)*$")]]
    """For each entry, the releases on which it was checked."""


class Group(Strict):
    reason: str = Field(min_length=1)
    needs_gpus: bool = False
    """Whether these take effect only on several real GPUs."""
    names: list[str] = Field(default_factory=list)
    """Switches, and names with all their arguments."""
    arguments: dict[str, list[str]] = Field(default_factory=dict)


class LeftOut(Strict):
    version: Literal[1]
    group: list[Group]


def load_checked() -> dict[Release, set[str]]:
    checked: dict[Release, set[str]] = {}
    for entry, releases in files.read(CHECKED, Checked).entries.items():
        for release in releases.split():
            checked.setdefault(tuple(map(int, release.split("."))), set()).add(entry)
    return checked


def save_checked(checked: dict[Release, set[str]]) -> None:
    entries = {
        entry: " ".join(".".join(map(str, r)) for r in sorted(checked) if entry in checked[r])
        for entry in set().union(*checked.values())
    }
    files.write(CHECKED, Checked(version=1, entries=entries))


def load_reasons() -> dict[str, Group]:
    reasons: dict[str, Group] = {}
    for group in files.read(LEFT_OUT, LeftOut, files.parse_toml).group:
        arguments = [f"{call}({a})" for call, listed in group.arguments.items() for a in listed]
        reasons |= dict.fromkeys([*group.names, *arguments], group)
    return reasons

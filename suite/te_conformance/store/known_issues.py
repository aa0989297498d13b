"""The known-issues file: which checks are expected to fail, in which releases, and why."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal

from packaging.specifiers import SpecifierSet
from packaging.version import Version
from pydantic import AfterValidator, Field

from te_conformance.store import files
from te_conformance.store.files import Strict

Text = Annotated[str, Field(min_length=1)]
Versions = Annotated[Text, AfterValidator(lambda text: str(SpecifierSet(text)))]


class Issue(Strict):
    check: Text
    """A check's name with its parameters, where `*` stands for anything."""
    excluding: Text | None = None
    reason: Text
    te: Versions | None = None
    torch: Versions | None = None
    capability: Versions | None = None
    """The GPU's compute capability."""
    symptom: str = ""
    """Text that the failure message must contain. Other failures are still reported."""
    in_kernels: bool = False
    """Whether the bug is in TE's compiled code, which a simulated run does not use."""
    fatal: bool = False
    """Whether it kills the process or its CUDA context, so that the check must not run."""
    seen_on_gpu: bool = False
    """For a shipped entry: whether it was reproduced on TE's real kernels."""
    link: str | None = None

    def matches(self, name: str) -> bool:
        return _matches(self.check, name) and not _matches(self.excluding or "", name)

    def applies(self, versions: Mapping[str, str | None]) -> bool:
        """A development build counts as the release that it leads to."""
        ranges = {"te": self.te, "torch": self.torch, "capability": self.capability}
        return all(
            (found := versions[name]) and Version(found).base_version in SpecifierSet(wanted)
            for name, wanted in ranges.items()
            if wanted
        )


class KnownIssues(Strict):
    version: Literal[1]
    issue: list[Issue] = Field(default_factory=list)


def _matches(pattern: str, name: str) -> bool:
    """Glob match with literal brackets. A pattern without brackets matches all parameters."""
    glob = re.sub(r"[?[]", r"[\g<0>]", pattern)
    return fnmatchcase(name, glob) or fnmatchcase(name.partition("[")[0], glob)


def load(path: Path) -> list[Issue]:
    return files.read(path, KnownIssues, files.parse_toml).issue

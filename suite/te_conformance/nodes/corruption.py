"""corruption.json: the GPUs that got a wrong bit. A later pass does not take one off the list."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import AwareDatetime, Field, field_validator

from te_conformance.nodes.findings import CORRUPTION, Finding
from te_conformance.nodes.summaries import Summary
from te_conformance.store import files, results
from te_conformance.store.files import BadFile, Strict

FILE = "corruption.json"


class Corruption(Strict):
    code: str
    detail: str
    node: str
    gpu: str
    seen: AwareDatetime

    @field_validator("code")
    @classmethod
    def _known(cls, code: str) -> str:
        if code not in CORRUPTION:
            raise ValueError(f"it is not one of {', '.join(sorted(CORRUPTION))}")
        return code

    @property
    def finding(self) -> Finding:
        return Finding(self.code, self.detail, self.node, self.gpu)


class Register(Strict):
    format: Literal["te-conformance corruption"] = "te-conformance corruption"
    version: Literal[1] = 1
    listed: dict[str, Corruption] = Field(default_factory=dict)
    cleared: dict[str, AwareDatetime] = Field(default_factory=dict)
    """Runs that started until then no longer count against the GPU."""

    def counts(self, card: str, started: datetime) -> bool:
        return card not in self.cleared or started > self.cleared[card]

    def updated(self, found: Iterable[tuple[Summary, Finding]], clear: Sequence[str]) -> "Register":
        """Keeps the most serious corruption of each GPU."""
        listed, cleared = dict(self.listed), dict(self.cleared)
        latest: dict[str, datetime] = {}
        for run, finding in found:
            case = listed.get(run.card)
            alone = case and (case.code, case.seen) == ("wrong-result", run.started)
            if alone and finding.code == "wrong-everywhere":  # Its neighbours' reports have come.
                del listed[run.card]
            if finding.code in CORRUPTION and self.counts(run.card, run.started):
                latest[run.card] = max(run.started, latest.get(run.card, run.started))
                if run.card not in listed or finding < listed[run.card].finding:
                    listed[run.card] = Corruption(**vars(finding), seen=run.started)
        for name in clear:
            uuid = name.removeprefix("GPU-").removeprefix("MIG-")
            for card in [card for card, case in listed.items() if uuid in (card, case.gpu)]:
                cleared[card] = max(results.now(), latest.get(card, listed[card].seen))
                del listed[card]
            if not any(uuid in (card, card.rpartition("/")[2]) for card in cleared):
                raise BadFile(Path(FILE), f"it does not list {name}")
        return Register(listed=listed, cleared=cleared)


def load(root: Path) -> Register:
    return files.read(root / FILE, Register) if (root / FILE).exists() else Register()


def update(
    root: Path, found: Sequence[tuple[Summary, Finding]], clear: Sequence[str]
) -> tuple[Register, OSError | None]:
    """Also gives the error if the register could not be saved, as in a read-only folder."""
    before = load(root)
    register = before.updated(found, clear)
    if register != before:
        try:
            with FileLock(root / f".{FILE}.lock", mode=0o666):
                register = load(root).updated(found, clear)
                files.write(root / FILE, register)
        except OSError as error:
            if clear:
                raise
            return register, error
    return register, None

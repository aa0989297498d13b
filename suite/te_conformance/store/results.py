"""results.json: everything that one run found. It is valid JSON at every moment of the run."""

import errno
import json
import os
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, Field

from te_conformance.store import files
from te_conformance.store.files import Strict
from te_conformance.store.known_issues import Effect
from te_conformance.store.timings import TimingResult

FILE = "results.json"
CUSTOM = "custom"
"""The kind of a user's own check."""
CRASH = "crash"
"""The kind of one of our checks, if its xdist worker died."""
UNREPEATED = "the plain run, repeated"
"""Starts the measures that compare two equal runs of a row of the grid."""

Outcome = Literal["passed", "failed", "skipped", "xfailed"]


class Measured(Strict):
    subject: str
    got: float | None
    """None for NaN or infinity."""
    allowed: str
    used: float | None
    passed: bool
    where: str = ""

    @property
    def is_tolerance(self) -> bool:
        """A count, such as of casts, is a whole number and may rightly sit at its limit."""
        return self.got is not None and not self.got.is_integer()


class Operand(Strict):
    scales: list[float | None]
    amaxes: list[float | None]
    saturated_steps: int


class Training(Strict):
    size: str
    precision: str
    losses: list[float | None]
    operands: dict[str, Operand]


class UnderLoad(Strict):
    """What NVML said of a GPU during a soak."""

    power_limit_w: float | None
    clocks_locked: bool
    pcie_lanes: int | None
    max_pcie_lanes: int | None


class Replay(Strict):
    """What became of one case of a recording."""

    outcome: Literal[
        "identical", "differs within rounding", "differs beyond rounding", "does not load"
    ]
    detail: str = ""


class Held(Strict):
    """The bytes that a layer holds between its forward and its backward pass."""

    layer: str
    recipe: str
    options: str = ""
    for_a_token: float
    for_a_parameter: float | None
    """None for a norm, which has too few to tell."""


class Excuse(Strict):
    """A known issue that explains a failure."""

    id: str
    notice: str = ""
    """Why its range decided that, and not its script."""


class Evidence(Strict):
    """Data that a check records besides its measures."""

    notes: list[str] = Field(default_factory=list)
    training: list[Training] = Field(default_factory=list)
    fingerprints: list[str] = Field(default_factory=list)
    """Hashes of results that identical machines compute identically."""
    rates: dict[str, float] = Field(default_factory=dict)
    timings: list[TimingResult] = Field(default_factory=list)
    under_load: list[UnderLoad] = Field(default_factory=list)
    replays: list[Replay] = Field(default_factory=list)
    """One for each attempt."""
    memory: list[Held] = Field(default_factory=list)
    known_issues: list[Excuse] = Field(default_factory=list)


class Check(Strict):
    name: str
    target: str
    parameters: str
    kind: str
    quantized: bool = False
    emulated: list[str] = Field(default_factory=list)
    outcome: Outcome
    seconds: float
    message: str = ""
    """Why it failed, was skipped or was expected to fail; or a notice, if it passed."""
    rerun: str = ""
    no_reproducer: str = ""
    """Why a failure cannot be put into a script."""
    repeated: bool | None = None
    """Whether a second attempt failed too, if there was one."""
    measures: list[Measured] = Field(default_factory=list)
    """Those that failed, and those closest to their limits."""
    evidence: Evidence = Field(default_factory=Evidence)

    @property
    def key(self) -> str:
        return f"{self.name}[{'-'.join(filter(None, [self.target, self.parameters]))}]"


class Setting(Strict):
    started: AwareDatetime
    suite: str
    host: str
    device: str
    model: str
    uuid: str | None
    simulated: bool
    stack: dict[str, str]
    flags: dict[str, str]
    seed: int
    level: str


class LayerSpeed(Strict):
    """One call of a layer of a user's model, in its own precision and in BF16."""

    model: str
    layer: str
    precision: str
    calls: float
    ms: float
    bf16_ms: float


class Present(Strict):
    """A known issue that the TE under test has."""

    id: str
    title: str
    effect: Effect | None
    workaround: str
    link: str | None
    checks: int
    """How many met it."""
    job: str = ""
    """Whether it hits the models of `--model`."""


class Ending(Strict):
    status: Literal["passed", "failed", "nothing tested", "incomplete"] = "incomplete"
    running: list[str] = Field(default_factory=list)
    verdict: list[str] = Field(default_factory=list)
    layers: list[LayerSpeed] = Field(default_factory=list)
    known_issues: list[Present] = Field(default_factory=list)
    """The worst first."""


class Results(Strict):
    format: Literal["te-conformance results"]
    version: Literal[1]
    setting: Setting
    checks: list[Check]
    ending: Ending

    @property
    def timings(self) -> list[TimingResult]:
        return [timing for check in self.checks for timing in check.evidence.timings]


def load(path: Path) -> Results:
    return files.read(path / FILE if path.is_dir() else path, Results)


def now() -> datetime:
    return datetime.now().astimezone().replace(microsecond=0)


class Writer:
    """Appends checks in place: a single write adds a check and replaces the JSON trailer."""

    def __init__(self, folder: Path, setting: Setting) -> None:
        self.file = os.open(folder / FILE, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        self.ending_at = self.length = 0
        self.separator = ""
        header = json.dumps({"format": "te-conformance results", "version": 1})[:-1]
        self._write(f'{header},\n"setting": {setting.model_dump_json()},\n"checks": [', Ending())

    def add(self, check: Check, ending: Ending) -> None:
        self._write(f"{self.separator}\n{check.model_dump_json(exclude_defaults=True)}", ending)
        self.separator = ","

    def update(self, ending: Ending) -> None:
        self._write("", ending)

    def close(self) -> None:
        os.fsync(self.file)
        os.close(self.file)

    def _write(self, addition: str, ending: Ending) -> None:
        added = addition.encode()
        # Earlier releases refuse these keys.
        unused = {name for name in ("layers", "known_issues") if not getattr(ending, name)}
        tail = f'\n],\n"ending": {ending.model_dump_json(exclude=unused)}}}\n'.encode()
        content = (added + tail).ljust(self.length - self.ending_at)
        # Grown with spaces first, so that a full disk leaves the file valid.
        self._put(b" " * (self.ending_at + len(content) - self.length), self.length)
        self._put(content, self.ending_at)
        self.length = self.ending_at + len(added + tail)
        self.ending_at += len(added)
        os.ftruncate(self.file, self.length)

    def _put(self, content: bytes, offset: int) -> None:
        if os.pwrite(self.file, content, offset) < len(content):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

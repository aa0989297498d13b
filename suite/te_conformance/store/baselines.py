"""Baselines: one file of timings for each model of device."""

from collections.abc import Mapping
from pathlib import Path
from statistics import median
from typing import Annotated, Literal

from filelock import FileLock
from pydantic import Field, NonNegativeInt, PositiveFloat

from te_conformance.paths import SHIPPED_BASELINES
from te_conformance.store import files
from te_conformance.store.files import BadFile, Strict

SITE_FOLDER = Path("baselines")
KEPT_RUNS = 10
KEPT_SAMPLES = 30
# The key of this suite's version in a timing's `stack`.
SUITE = "te-conformance"


class Run(Strict):
    """One process's timing of one benchmark."""

    median_ms: PositiveFloat
    host_ms: PositiveFloat | None
    samples_ms: Annotated[list[PositiveFloat], Field(min_length=3)]
    card: str | None
    """Distinguishes individual GPUs of the same model."""

    @classmethod
    def of(cls, seconds: list[float], host: float | None, card: str | None) -> "Run":
        def ms(value: float) -> float:
            return float(f"{value * 1000:.5g}")

        kept = min(len(seconds), KEPT_SAMPLES)
        return cls(
            median_ms=ms(median(seconds)),
            host_ms=None if host is None else ms(host),
            samples_ms=[ms(seconds[i * len(seconds) // kept]) for i in range(kept)],
            card=card,
        )


class Conditions(Strict):
    stack: dict[str, str]
    flags: dict[str, str]
    seed: int
    host_cpu: str
    power_limit_w: PositiveFloat | None

    @property
    def facts(self) -> dict[str, object]:
        rest = {"seed": self.seed, "host": self.host_cpu, "power limit": self.power_limit_w}
        return {**self.stack, **self.flags, **rest}


class Entry(Strict):
    workload_version: int
    conditions: Conditions
    peak_memory_bytes: NonNegativeInt
    runs: Annotated[list[Run], Field(min_length=1)]
    note: str | None = None
    launches: NonNegativeInt | None = None
    """The calls that launch kernels, in one call of the workload. Version 1 has none."""

    @property
    def median_ms(self) -> float:
        return median(run.median_ms for run in self.runs)


class Baseline(Strict):
    format: Literal["te-conformance baseline"]
    version: Literal[1, 2]
    model: str
    device: str
    benchmarks: dict[str, Entry]
    """By `target/workload-precision`."""


def folders(site: Path | None) -> list[Path]:
    """The baseline folders, in search order."""
    return list(dict.fromkeys([(site or SITE_FOLDER).resolve(), SHIPPED_BASELINES]))


def find(model: str, site: Path | None) -> Path | None:
    paths = (folder / f"{model}.json" for folder in folders(site))
    return next((path for path in paths if path.exists()), None)


def load(path: Path) -> Baseline:
    baseline = files.read(path, Baseline)
    if baseline.model != path.stem:
        raise BadFile(path, f"it was measured on {baseline.model}, not on {path.stem}")
    return baseline


def save(path: Path, device: str, measured: Mapping[str, Entry], extend: bool) -> None:
    """Keeps the entries that were not measured. With `extend`, keeps earlier runs too."""
    with FileLock(path.with_suffix(".lock")):
        entries = dict(load(path).benchmarks) if path.exists() else {}
        for key, new in measured.items():
            entries[key] = (
                _extended(path, key, entries[key], new) if extend and key in entries else new
            )
        baseline = Baseline(
            format="te-conformance baseline",
            version=2,
            model=path.stem,
            device=device,
            benchmarks=entries,
        )
        files.write(path, baseline)


def changes(old: Conditions, new: Conditions) -> list[str]:
    """Ignores the suite's own version: a changed workload has a new workload version instead."""
    before, after = old.facts, new.facts
    return [
        f"{name} {before.get(name)} -> {after.get(name)}"
        for name in before | after
        if before.get(name) != after.get(name) and name != SUITE
    ]


def differences(old: Entry, new: Entry) -> list[str]:
    """The differences that prevent merging two sets of runs into one entry."""
    workload = ["the workload"] * (old.workload_version != new.workload_version)
    return changes(old.conditions, new.conditions) + workload


def _extended(path: Path, key: str, old: Entry, new: Entry) -> Entry:
    if changed := differences(old, new):
        raise BadFile(path, f"{key} cannot be extended, since this changed: {', '.join(changed)}")
    runs = [*old.runs, *new.runs][-KEPT_RUNS:]
    peak = min(old.peak_memory_bytes, new.peak_memory_bytes)  # One run's spike is not the norm.
    note = new.note or old.note
    return new.model_copy(update={"runs": runs, "peak_memory_bytes": peak, "note": note})

"""As much of a report as a comparison needs: hundreds of whole ones would not fit in memory."""

import sys
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from te_conformance.store.baselines import SUITE
from te_conformance.store.results import Check, Results, Setting
from te_conformance.store.timings import TimingResult
from te_conformance.timing import verdict

MESSAGE_CHARACTERS = 300


class State(NamedTuple):
    outcome: str
    message: str = ""
    known_issues: tuple[str, ...] = ()
    """The ids of all that it met. Its message names the worst."""


ABSENT = State("absent")


class Timing(NamedTuple):
    ms: float
    error: float
    peak_bytes: int
    version: int
    card: str | None
    place: verdict.Place
    noise: verdict.Noise
    is_step: bool
    disturbance: str | None


@dataclass(frozen=True)
class Night:
    name: str
    setting: Setting
    status: str
    running: list[str]
    positions: Mapping[str, int]
    """Where each check is in `states` and `used`. Nights with the same checks share it."""
    states: Sequence[State]
    used: Sequence[float]
    """The largest share of a limit that each check used."""
    timings: Mapping[str, Timing]

    @classmethod
    def of(cls, name: str, results: Results) -> "Night":
        keys, checks = [], []
        for key, check in sorted({check.key: check for check in results.checks}.items()):
            keys.append(sys.intern(key))
            checks.append(check)
        return cls(
            name,
            results.setting,
            results.ending.status,
            results.ending.running,
            _positions(tuple(keys)),
            list(map(_state_of, checks)),
            array("f", (max((m.used or 0 for m in c.measures), default=0) for c in checks)),
            {sys.intern(result.key): _timing(result) for result in results.timings},
        )

    def state(self, key: str) -> State:
        return self.states[self.positions[key]] if key in self.positions else ABSENT

    @property
    def finished(self) -> bool:
        return self.status in ("passed", "failed")

    @property
    def stack(self) -> dict[str, str]:
        setting = self.setting
        return {"device": setting.device, **setting.stack, **setting.flags, SUITE: setting.suite}


_state = cache(State)


def _state_of(check: Check) -> State:
    met = tuple(issue.id for issue in check.evidence.known_issues)
    return _state(check.outcome, check.message.partition("\n")[0][:MESSAGE_CHARACTERS], met)


@cache
def _positions(keys: tuple[str, ...]) -> dict[str, int]:
    return {key: position for position, key in enumerate(keys)}


def _timing(result: TimingResult) -> Timing:
    entry, run = result.entry, result.entry.runs[0]
    return Timing(
        run.median_ms,
        verdict.median_error(run),
        entry.peak_memory_bytes,
        entry.workload_version,
        run.card,
        verdict.Place.of(entry),
        verdict.noise_of(entry.runs, result.is_step),
        result.is_step,
        result.disturbance,
    )

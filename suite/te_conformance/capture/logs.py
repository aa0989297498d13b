"""Turns the logs of a job's processes into a model."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median_low
from typing import Any

import pydantic

from te_conformance.store.layers import ModelLayer
from te_conformance.store.models import FORMAT, MOST_LAYERS, Call, Model, Observed, Use

MOST_TOKEN_COUNTS = 3
MOST_NAMES = 3
_STEP = b'{"step": true}'
_OF_STEPS = (_STEP, b'{"layer"', b'{"call"')
"""How the lines start that tell whether another step has begun."""


@dataclass
class _Log:
    lines: Counter[bytes] = field(default_factory=Counter)
    last: bytes = b""
    read: int = 0

    @property
    def steps(self) -> int:
        return self.lines[_STEP] + (self.last != _STEP)


@dataclass
class _Seen:
    names: set[str] = field(default_factory=set)
    uses: dict[str, Any] = field(default_factory=dict)
    calls: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    """In a step of the average process, by the number of tokens."""


class Logs:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self.logs: dict[Path, _Log] = {}

    def read_on(self) -> bool:
        """Whether there was anything new."""
        new = False
        for path in sorted(self.folder.glob("*.log")):
            log = self.logs.get(path, _Log())
            with path.open("rb") as file:
                file.seek(log.read)
                *lines, _unfinished = file.read().split(b"\n")
            if lines:
                log.lines.update(lines)
                log.read += sum(map(len, lines)) + len(lines)
                log.last = next((x for x in reversed(lines) if x.startswith(_OF_STEPS)), log.last)
                self.logs[path], new = log, True
        return new

    def raised(self) -> str | None:
        """The first exception that a call of TE ended in."""
        entries = (json.loads(line) for log in self.logs.values() for line in log.lines)
        return next((entry["raised"] for entry in entries if "raised" in entry), None)

    def model(self) -> Model | None:
        seen: defaultdict[str, _Seen] = defaultdict(_Seen)
        others: dict[str, dict[str, Any]] = {}
        switches: dict[str, str] = {}
        missed: set[str] = set()
        versions: dict[str, str] = {}
        uses: dict[tuple[Path, int], dict[str, Any]] = {}
        for path, log in self.logs.items():
            for line, count in log.lines.items():
                match entry := json.loads(line):
                    case {"layer": layer, "uses": options, "tokens": tokens}:
                        name = layer.pop("name")
                        same = seen[json.dumps(layer)]
                        same.names.add(layer["module"] if name.isdecimal() else name)
                        same.uses |= options
                        if tokens:
                            same.calls[tokens] += count / log.steps / len(self.logs)
                    case {"call": call}:  # Of those that differ only in size, the largest.
                        key = str([call["module"], call["recipe"], *call["options"]])
                        both = [others.get(key, entry), entry]
                        others[key] = max(both, key=lambda entry: entry["elements"])
                    case {"use": number}:  # Its last line holds all the earlier ones.
                        uses[path, number] = entry
                    case {"switches": given}:
                        switches |= given
                        versions |= entry.get("versions", {})
                    case {"missed": what}:
                        missed.add(what)
        if not (seen or others or missed or (uses and not self.raised())):
            return None
        observed = Observed(**versions, whole=not missed, uses=_distinct(uses.values()))
        layers, calls = _layers(seen), [Call(**entry["call"]) for entry in others.values()]
        calls += [layer for layer in layers if isinstance(layer, Call)]
        known = [layer for layer in layers if isinstance(layer, ModelLayer)]
        if len(known) > MOST_LAYERS:
            known = sorted(known, key=lambda layer: -layer.flops)[:MOST_LAYERS]
            missed.add(f"all but the {MOST_LAYERS} layers with the most FLOPs")
        steps = max(log.steps for log in self.logs.values())
        return Model(
            format=FORMAT,
            version=2,
            name=_as_text(self.name),
            layers=known,
            other_calls=calls,
            switches=switches,
            observed=observed,
            assumed=[f"{steps} step(s) of {len(self.logs)} process(es) stand for the job"],
            not_covered=[*map(_as_text, sorted(missed)), "GEMMs outside TE, and communication"],
        )


def _layers(seen: dict[str, _Seen]) -> list[ModelLayer | Call]:
    """A `Call` stands for what no layer can describe, such as a custom recipe."""
    found: list[ModelLayer | Call] = []
    for key, same in seen.items():
        given, name = json.loads(key), _as_text("+".join(sorted(same.names)[:MOST_NAMES]))
        given["options"] |= same.uses
        for tokens, calls in representative(same.calls).items():
            try:
                found.append(
                    ModelLayer(**given, name=name, tokens=tokens, calls=float(f"{calls:.4g}"))
                )
            except pydantic.ValidationError:
                shape = f"{given['dtype']} {[tokens, given['in_features']]}"
                described = {name: given[name] for name in ("module", "recipe", "options")}
                found.append(Call(inputs=[shape], **described))
    return found


def _distinct(entries: Collection[dict[str, Any]]) -> list[Use]:
    """The distinct uses, each with the words that apply to the whole job."""
    of_job = {word for entry in entries if entry["of"] == "job" for word in entry["words"]}
    found = {
        (entry["of"], recipe, tuple(sorted(map(_as_text, {*entry["words"], *of_job}))))
        for entry in entries
        if entry["of"] != "job"
        for recipe in entry["recipes"]
    }
    return [Use(of=of, recipe=recipe, words=list(words)) for of, recipe, words in sorted(found)]


def representative(calls: dict[int, float]) -> dict[int, float]:
    """The fewest, the median and the most tokens, each with the calls that are nearest to it."""
    kept = sorted(calls)
    if len(kept) > MOST_TOKEN_COUNTS:
        kept = [kept[0], median_low(kept), kept[-1]]
    collapsed = dict.fromkeys(kept, 0.0)
    for tokens, count in calls.items():
        collapsed[min(kept, key=lambda other: abs(other - tokens))] += count
    return collapsed


def _as_text(text: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in text[:200])

"""Watches each layer's operands while a model runs."""

import warnings
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from torch import nn

from te_conformance.audit import findings, layers, readings
from te_conformance.audit.errors import AuditError
from te_conformance.audit.findings import Finding
from te_conformance.audit.probes import Probe
from te_conformance.audit.readings import Reading
from te_conformance.spec import FP8_BY_RECIPE, PRECISIONS, PrecisionName

KEPT = 256
_SAW_NOTHING = (
    "no layer was seen in a watched step. If the model is compiled, run the step under "
    "torch.compiler.set_stance('force_eager' if watch.sampling else 'default')"
)


@dataclass
class Record:
    """Observations of one layer over the sampled steps."""

    calls: int = 0
    fp8_calls: int = 0
    flops: int = 0
    """FLOPs of the forward GEMMs."""
    readings: dict[str, deque[Reading]] = field(default_factory=dict)
    """The most recent readings of each operand."""
    findings: list[Finding] = field(default_factory=list)
    """The first finding of each kind for each operand."""

    @property
    def ran_fp8(self) -> bool:
        return 0 < self.calls == self.fp8_calls

    def count(self, fp8: bool, flops: int) -> None:
        self.calls += 1
        self.fp8_calls += fp8
        self.flops += flops

    def add(self, operand: str, reading: Reading) -> list[Finding]:
        history = self.readings.setdefault(operand, deque(maxlen=KEPT))
        found = findings.judge(operand, reading, history[-1] if history else None)
        found = [replace(finding, step=reading.step) for finding in found]
        history.append(reading)
        known = {(finding.kind, finding.operand) for finding in self.findings}
        self.findings += [finding for finding in found if (finding.kind, operand) not in known]
        return found


def fp8_with(scaling: str) -> PrecisionName:
    if scaling not in FP8_BY_RECIPE:
        raise AuditError(f"the scaling is one of {', '.join(FP8_BY_RECIPE)}, not {scaling!r}")
    return FP8_BY_RECIPE[scaling]


class Watch:
    """Records operand statistics. Call `step` after each backward. Hooks run on sampled steps."""

    def __init__(self, model: nn.Module, *, every: int = 1, scaling: str | None = None) -> None:
        """With `scaling`, operands are read as that recipe would cast them, whatever runs."""
        if not isinstance(every, int) or every < 1:
            raise AuditError(f"every must be a positive integer, not {every!r}")
        self.every, self.steps = every, 0
        recipe = PRECISIONS[fp8_with(scaling)].recipe if scaling else None
        found = layers.find(model)
        self.layers = {name: Record() for name in found}
        self._probes = {n: Probe(found[n], self.layers[n].count, recipe) for n in found}
        self._hooks, self._closed = ExitStack(), False
        self.skip_to(0)

    @property
    def sampling(self) -> bool:
        return not self._closed and self.steps % self.every == 0

    @property
    def fp8_share(self) -> float:
        """The fraction of the layers' FLOPs that ran in FP8. Other GEMMs are not watched."""
        total = sum(record.flops for record in self.layers.values())
        return sum(r.flops for r in self.layers.values() if r.ran_fp8) / total if total else 0.0

    def step(self) -> dict[str, list[Finding]]:
        """Ends a step and returns its findings by layer."""
        if self.sampling and not any(probe.samples for probe in self._probes.values()):
            warnings.warn(_SAW_NOTHING, stacklevel=2)
        found = self._read() if self.sampling else {}
        self.skip_to(self.steps + 1)
        return found

    def skip_to(self, step: int) -> None:
        self._hooks.close()
        self.steps = step
        if self.sampling:
            for probe in self._probes.values():
                probe.attach(self._hooks)

    def close(self) -> None:
        self._hooks.close()
        self._read()
        self._closed = True

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self) -> dict[str, list[Finding]]:
        probes = self._probes
        keys = [(name, operand) for name, probe in probes.items() for operand in probe.samples]
        samples = [probes[name].samples.pop(operand) for name, operand in keys]
        formats = [probes[name].formats[operand] for name, operand in keys]
        found: dict[str, list[Finding]] = {}
        for (name, operand), reading in zip(
            keys, readings.read(samples, formats, self.steps), strict=True
        ):
            if wrong := self.layers[name].add(operand, reading):
                found.setdefault(name, []).extend(wrong)
        return found

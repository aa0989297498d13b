"""Watches each layer's operands while a model runs."""

import warnings
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from te_conformance.audit import findings, layers, libraries, operands, readings
from te_conformance.audit.errors import AuditError
from te_conformance.audit.findings import Finding
from te_conformance.audit.gemm_spy import GemmSpy
from te_conformance.audit.layers import Layer
from te_conformance.audit.readings import Reading
from te_conformance.audit.switches import Switch
from te_conformance.spec import Format
from te_conformance.targets.te import meta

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

    def add(self, operand: str, reading: Reading) -> list[Finding]:
        history = self.readings.setdefault(operand, deque(maxlen=KEPT))
        found = findings.judge(operand, reading, history[-1] if history else None)
        history.append(reading)
        known = {(finding.kind, finding.operand) for finding in self.findings}
        self.findings += [finding for finding in found if (finding.kind, operand) not in known]
        return found


class Watch:
    """Records operand statistics. Call `step` after each backward. Hooks run on sampled steps."""

    def __init__(self, model: nn.Module, *, every: int = 1) -> None:
        if not isinstance(every, int) or every < 1:
            raise AuditError(f"every must be a positive integer, not {every!r}")
        self.every, self.steps = every, 0
        self._probes = {name: _Probe(layer) for name, layer in layers.find(model).items()}
        self.layers = {name: probe.record for name, probe in self._probes.items()}
        self._hooks, self._closed = ExitStack(), False
        self.skip_to(0)

    @property
    def sampling(self) -> bool:
        return not self._closed and self.steps % self.every == 0

    @property
    def fp8_share(self) -> float:
        """The fraction of the layers' FLOPs that ran in FP8."""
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
        formats = [probes[name].format_of(operand) for name, operand in keys]
        found: dict[str, list[Finding]] = {}
        for (name, operand), reading in zip(
            keys, readings.read(samples, formats, self.steps), strict=True
        ):
            if wrong := self.layers[name].add(operand, reading):
                found.setdefault(name, []).extend(wrong)
        return found


class _Probe:
    """One layer's hooks. If it is called repeatedly in a step, the largest amax is kept."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.record = layer, Record()
        self.samples: dict[str, Tensor] = {}
        self._scales: dict[str, Tensor] = {}
        self._spy, self._spying, self._attached = GemmSpy(), ExitStack(), False

    def attach(self, hooks: ExitStack) -> None:
        module, self._attached = self.layer.module, True
        hooks.enter_context(module.register_forward_pre_hook(self._before))
        hooks.enter_context(
            module.register_forward_hook(self._after, with_kwargs=True, always_call=True)
        )
        hooks.callback(self._detach)

    def format_of(self, operand: str) -> Format:
        return meta.gradient_format(self._engine()) if "gradient" in operand else "E4M3"

    def _detach(self) -> None:
        self._spying.close()  # After a KeyboardInterrupt, torch calls no hook.
        self._attached = False

    def _engine(self) -> nn.Module:
        forward = self.layer.module.forward
        return (
            forward.engine(forward.precision) if isinstance(forward, Switch) else self.layer.module
        )

    def _delayed_scales(self) -> dict[str, Tensor]:
        engine, forward = self._engine(), self.layer.module.forward
        library = libraries.library_of(engine)
        if not library or (isinstance(forward, Switch) and forward.precision != "fp8_delayed"):
            return {}
        states = libraries.target_named(library, self.layer.device).scaling_state(engine)
        return {operand: state.scale.clone() for operand, state in states.items()}

    def _before(self, *_: object) -> None:
        self._scales, self._spy.saw_fp8 = self._delayed_scales(), False
        if libraries.library_of(self._engine()) != "te":
            self._spying.enter_context(self._spy)

    @torch.no_grad()
    def _after(self, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self._spying.close()
        if output is None or not (y := layers.main_output(output)).numel():
            return
        fp8 = self._spy.saw_fp8 or meta.ran_fp8(self._engine())
        scales = self._scales if fp8 else {}
        call = self.layer.call(args, kwargs)
        forward, backward = operands.of(self.layer, call)
        sizes = [x.numel() for operand, x in forward.items() if operand.endswith("weight")]
        weights_per_row = sizes[0] if self.layer.grouped else sum(sizes)
        self.record.calls += 1
        self.record.fp8_calls += fp8
        self.record.flops += 2 * sum(call.groups) * weights_per_row
        self._sample(forward, scales)
        if y.requires_grad:
            on_gradient(y, partial(self._backward, backward, scales))

    @torch.no_grad()
    def _backward(
        self, backward: Callable[[Tensor], operands.Operands], scales: dict[str, Tensor], dy: Tensor
    ) -> None:
        if self._attached:
            self._sample(backward(dy), scales)

    def _sample(self, tensors: operands.Operands, scales: dict[str, Tensor]) -> None:
        for operand, x in tensors.items():
            new, old = readings.sample(x, scales.get(operand)), self.samples.get(operand)
            self.samples[operand] = new if old is None else readings.larger(old, new)


def on_gradient(y: Tensor, use: Callable[[Tensor], None]) -> None:
    """Hooks the base tensor if possible: an in-place op, such as ReLU, drops a view's hooks."""
    base, shape = y._base, y.shape
    whole = base is not None and base.numel() == y.numel() and y.is_contiguous()
    hooked = base if base is not None and whole and base.grad_fn else y
    hooked.register_hook(lambda dy: None if dy is None else use(dy.reshape(shape)))

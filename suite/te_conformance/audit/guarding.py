"""Falls back to a higher precision per layer when training is unstable, and reverts later."""

import logging
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn

from te_conformance.audit.applying import apply
from te_conformance.audit.errors import AuditError
from te_conformance.audit.findings import Finding
from te_conformance.audit.hysteresis import LayerState, LossTrend
from te_conformance.audit.watching import Watch
from te_conformance.reference.formats import FORMATS
from te_conformance.reference.scaling import scale_for
from te_conformance.spec import PrecisionName, is_fp8
from te_conformance.store.plans import Plan

VERSION = 1
_log = logging.getLogger("te_conformance.audit")


@dataclass(frozen=True)
class Change:
    step: int
    layer: str
    before: PrecisionName
    after: PrecisionName
    cause: str

    def __str__(self) -> str:
        return f"step {self.step}: {self.layer} from {self.before} to {self.after}: {self.cause}"


class _View(NamedTuple):
    """What one rank saw in a step."""

    loss: float
    causes: dict[str, str]
    amaxes: dict[str, dict[str, float]]


class Guard:
    """Applies a plan. Call `step` on every rank of `group` after each backward pass."""

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        *,
        target: str | None = None,
        patience: int = 20,
        every: int = 1,
        group: Any = None,
    ) -> None:
        if patience < 1:
            raise AuditError(f"patience must be at least 1, not {patience!r}")
        self.patience, self.group, self._planned = patience, group, plan.precisions
        self.changes: list[Change] = []
        self._trend, self._states = LossTrend(), {name: LayerState() for name in plan.layers}
        self.watch = Watch(model, every=every)
        try:
            self._applied = apply(model, plan, target=target)
        except AuditError:
            self.watch.close()
            raise

    @property
    def precisions(self) -> dict[str, PrecisionName]:
        return {name: switch.precision for name, switch in self._applied.switches.items()}

    def step(self, loss: Tensor | float) -> list[Change]:
        """Ends a step and returns the precision changes that take effect in the next one."""
        step, sampled = self.watch.steps, self.watch.sampling
        found = self.watch.step()
        if not sampled:
            return []
        views = self._from_all_ranks(self._view(step, loss, found))
        bad_loss = self._trend.observe(sum(view.loss for view in views) / len(views))
        changes = []
        for name, state in sorted(self._states.items()):
            cause = next((view.causes[name] for view in views if name in view.causes), bad_loss)
            amaxes: dict[str, float] = {}
            for operand, amax in (item for view in views for item in view.amaxes[name].items()):
                amaxes[operand] = max(amaxes.get(operand, 0.0), amax)
            if self._planned[name] != "fp32" and (
                why := state.observe(cause, amaxes, self.patience)
            ):
                changes.append(self._switch(step, name, why))
        self.changes += changes
        return changes

    def state_dict(self) -> dict[str, Any]:
        """Plain values and tensors, including the delayed scales that `nn.Linear` cannot save."""
        switches = self._applied.switches
        return {
            "version": VERSION,
            "plan": dict(self._planned),
            "step": self.watch.steps,
            "loss": asdict(self._trend),
            "layers": {name: asdict(state) for name, state in self._states.items()},
            "changes": [asdict(change) for change in self.changes],
            "scales": {
                name: {
                    operand: torch.cat([state.scale[None], state.history]).cpu()
                    for operand, state in switch.existing_scales().items()
                }
                for name, switch in switches.items()
                if switch.precision == "fp8_delayed"
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (version := state.get("version")) != VERSION:
            raise AuditError(f"expected a guard state of version {VERSION}, got {version!r}")
        try:
            plan, step, scales = dict(state["plan"]), int(state["step"]), dict(state["scales"])
            if differing := sorted(plan.items() ^ self._planned.items()):
                raise AuditError(f"this state belongs to another plan: {differing[0][0]!r} differs")
            states = {name: LayerState(**state["layers"][name]) for name in plan}
            trend, changes = LossTrend(**state["loss"]), [Change(**c) for c in state["changes"]]
        except (KeyError, TypeError) as error:
            raise AuditError(f"the guard's state is damaged: {error!r}") from error
        self._states, self._trend, self.changes = states, trend, changes
        self.watch.skip_to(step)
        for name, switch in self._applied.switches.items():
            switch.precision = self._precision_of(name)
            for operand, saved in scales.get(name, {}).items():
                live = switch.delayed_scales()[operand]
                live.scale.copy_(saved[0])
                newest = saved[1:][-len(live.history) :]
                live.history.zero_()[-len(newest) :].copy_(newest)

    def close(self) -> None:
        self.watch.close()
        self._applied.remove()

    def __enter__(self) -> "Guard":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _view(self, step: int, loss: Tensor | float, found: dict[str, list[Finding]]) -> _View:
        causes, amaxes = {}, {}
        for name, precision in self._planned.items():
            if threats := [f for f in found.get(name, []) if _threatens(f, precision)]:
                causes[name] = threats[0].without_step
            amaxes[name] = {
                operand: history[-1].amax
                for operand, history in self.watch.layers[name].readings.items()
                if history[-1].step == step and math.isfinite(history[-1].amax)
            }
        return _View(loss.item() if isinstance(loss, Tensor) else loss, causes, amaxes)

    def _from_all_ranks(self, view: _View) -> list[_View]:
        """All-gathers the observations, so that every rank makes the same decision."""
        if not distributed.is_initialized():
            return [view]
        views = [view] * distributed.get_world_size(self.group)
        distributed.all_gather_object(views, view, self.group)
        return views

    def _precision_of(self, name: str) -> PrecisionName:
        planned = self._planned[name]
        if not self._states[name].raised:
            return planned
        return "bf16" if is_fp8(planned) else "fp32"

    def _switch(self, step: int, name: str, cause: str) -> Change:
        switch = self._applied.switches[name]
        change = Change(step, name, switch.precision, self._precision_of(name), cause)
        switch.precision = change.after
        if change.after == "fp8_delayed":  # Reset the amax history that caused the fallback.
            for operand, live in switch.delayed_scales().items():
                amax = self._states[name].amaxes.get(operand, 0.0)
                format = FORMATS["E5M2" if operand.endswith("gradient") else "E4M3"]
                live.scale.fill_(scale_for(amax, format))
                live.history.zero_()[1:].fill_(amax)
        _log.warning("%s", change)
        return change


def _threatens(finding: Finding, planned: PrecisionName) -> bool:
    if finding.kind == "tiny gradient":  # FP8 is scaled, and BF16 has enough range.
        return planned == "fp16"
    return finding.kind == "not finite" or is_fp8(planned)

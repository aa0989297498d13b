"""Applies a precision plan without changing the model's modules, parameters or checkpoints."""

from collections.abc import Mapping
from contextlib import ExitStack
from difflib import get_close_matches

from torch import nn

from te_conformance.audit import layers, libraries
from te_conformance.audit.errors import AuditError
from te_conformance.audit.layers.base import Layer
from te_conformance.audit.switches import Switch
from te_conformance.spec import PrecisionName, is_fp8
from te_conformance.store.plans import Plan


class Applied:
    """An applied plan. It is undone by `remove`, or at the end of a `with` block."""

    def __init__(
        self, model: nn.Module, precisions: Mapping[str, PrecisionName], target: str | None
    ) -> None:
        found = layers.find(model)
        check(found, precisions)
        self.switches = {
            name: _switch(found[name], precision, target) for name, precision in precisions.items()
        }
        self._before = {name: vars(found[name].module).get("forward") for name in precisions}
        self._exposed = ExitStack()
        for switch in self.switches.values():
            self._exposed.enter_context(switch.layer.exposed())
            vars(switch.layer.module)["forward"] = switch

    def set(self, precisions: Mapping[str, PrecisionName]) -> None:
        for name, precision in precisions.items():
            self.switches[name].precision = precision

    def remove(self) -> None:
        self._exposed.close()
        while self._before:
            name, before = self._before.popitem()
            attributes = vars(self.switches[name].layer.module)
            attributes.pop("forward", None)
            if before:
                attributes["forward"] = before

    def __enter__(self) -> "Applied":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def apply(model: nn.Module, plan: Plan, *, target: str | None = None) -> Applied:
    """Plain linear layers get their FP8 from `target`. TE's modules always run on TE."""
    return Applied(model, plan.precisions, target)


def check(found: Mapping[str, Layer], precisions: Mapping[str, PrecisionName]) -> None:
    for name, precision in precisions.items():
        if name not in found:
            hint = "".join(f"; the nearest is {n!r}" for n in get_close_matches(name, found, n=1))
            raise AuditError(f"the plan names {name!r}, but the model has no such layer{hint}")
        layer = found[name]
        if problem := layer.why_fixed() or layer.why_not(precision):
            raise AuditError(f"{name!r} cannot run in {precision}: {problem}")


def _switch(layer: Layer, precision: PrecisionName, wanted: str | None) -> Switch:
    name = libraries.choose(layer.library or wanted, layer.device, is_fp8(precision))
    if problem := libraries.why_not(name, layer.device, precision):
        raise AuditError(f"{layer.name!r} cannot run in {precision}: {problem}")
    return Switch(layer, libraries.target_named(name, layer.device), precision)

"""Which library runs a layer's GEMMs, and what the audit must know about each."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import nn

from te_conformance.audit.errors import AuditError
from te_conformance.machine import capabilities, detection
from te_conformance.machine.description import Machine
from te_conformance.reference.formats import E4M3
from te_conformance.spec import Format, Recipe
from te_conformance.targets import registry, te
from te_conformance.targets.base import Target
from te_conformance.targets.scaled_mm import modules

_TE_LAYERS = {"Linear", "LayerNormLinear", "LayerNormMLP"}


def library_of(module: nn.Module) -> str | None:
    """The target that a module is a layer of, if any."""
    if isinstance(module, modules.Linear | modules.LayerNormMLP):
        return "torch"
    from_te = any(
        kind.__module__.startswith("transformer_engine.pytorch.module.")
        and kind.__name__ in _TE_LAYERS
        for kind in type(module).__mro__
    )
    return "te" if from_te else None


@cache
def target_named(name: str, device: torch.device) -> Target:
    return registry.TARGETS[name](device)


def choose(name: str | None, device: torch.device, fp8: bool = True) -> str:
    """Checks that a target runs on `device`. The default is TE wherever it is installed."""
    if name not in ("te", "torch", None):
        raise AuditError(f"the target is 'te' or 'torch', not {name!r}")
    machine = _machine(device.type)
    if name is None:
        installed = machine.te.version or machine.te.import_error
        name = "te" if installed and (machine.gpu or machine.te.simulated) else "torch"
    if problem := capabilities.skip_reason(machine, {name, "quantized"} if fp8 else {name}):
        raise AuditError(f"the {name} target cannot run a model on {device}: {problem}")
    return name


def describe(name: str, device: torch.device) -> str:
    machine = _machine(device.type)
    emulated = "" if machine.gpu else " (FP8 is emulated: no GPU kernel runs)"
    return f"the {name} target on {machine.device}{emulated}"


@cache
def _machine(device_type: str) -> Machine:
    machine = detection.detect(cpu_only=device_type != "cuda")
    return replace(machine, te=te.probe(has_gpu=machine.gpu is not None))


def region(target: Target, recipe: Recipe | None) -> AbstractContextManager[object]:
    """Like the target's autocast, but `None` also suspends an FP8 region around it."""
    if recipe is None and isinstance(target, te.TeTarget):
        return (getattr(target.te, "autocast", None) or target.te.fp8_autocast)(enabled=False)
    return target.autocast(recipe)


def te_ran_fp8(module: nn.Module) -> bool:
    """TE's GEMMs are no torch operations. This is the flag that its latest forward obeyed."""
    return library_of(module) == "te" and bool(module.fp8)


def gradient_format(module: nn.Module) -> Format:
    return "E4M3" if _te_state(module).get("fp8_max_bwd") == E4M3.max else "E5M2"


def allow_new_scales(module: nn.Module) -> None:
    """TE enrols a module for scale updates once. Current scaling discards the enrolled state, so
    the module's scales would stay at 1 if it ever came back to delayed scaling."""
    _te_state(module).pop("buffer_index_and_autocast_key", None)


def _te_state(module: nn.Module) -> dict[str, Any]:
    return getattr(module, "fp8_meta", {})

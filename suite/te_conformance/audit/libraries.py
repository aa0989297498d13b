"""Which library runs a layer's GEMMs, and whether it can on this machine."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache

import torch
from torch import nn

from te_conformance.audit.errors import AuditError
from te_conformance.machine import capabilities, detection
from te_conformance.machine.description import Machine
from te_conformance.spec import PRECISIONS, PrecisionName, Recipe
from te_conformance.targets import registry, te
from te_conformance.targets.base import Target
from te_conformance.targets.scaled_mm import modules
from te_conformance.targets.te import meta


def library_of(module: nn.Module) -> str | None:
    """The name of the target that implements this module, if any."""
    if isinstance(module, modules.Linear | modules.LayerNormMLP | modules.GroupedLinear):
        return "torch"
    kind = meta.kind_of(module)
    # A GroupedLinear may keep all its groups in one tensor of TE's own, which cannot be read.
    return "te" if kind and (kind != "GroupedLinear" or hasattr(module, "weight0")) else None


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


def why_not(name: str, device: torch.device, precision: PrecisionName) -> str | None:
    """Why a target lacks a precision's recipe."""
    if (recipe := PRECISIONS[precision].recipe) is None:
        return None
    if recipe.scaling not in target_named(name, device).recipes:
        return "this TE lacks that recipe"
    return capabilities.skip_reason(_machine(device.type), {name, recipe.scaling})


def is_fast(name: str, device: torch.device, precision: PrecisionName) -> bool:
    """Whether a precision is worth offering. A CPU stands in for any GPU."""
    recipe, emulated = PRECISIONS[precision].recipe, target_named(name, device).emulated
    slow = device.type == "cuda" and recipe is not None and recipe.scaling in emulated
    return not (slow or why_not(name, device, precision))


def describe(name: str, device: torch.device) -> str:
    machine = _machine(device.type)
    emulated = "" if machine.gpu else " (FP8 is emulated: no GPU kernel runs)"
    return f"the {name} target on {machine.device}{emulated}"


@cache
def _machine(device_type: str) -> Machine:
    machine = detection.detect(cpu_only=device_type != "cuda")
    return replace(machine, te=te.probe(has_gpu=machine.gpu is not None))


def region(target: Target, recipe: Recipe | None) -> AbstractContextManager[object]:
    """Like the target's autocast, but `None` also disables an enclosing FP8 autocast."""
    if recipe is None and isinstance(target, te.TeTarget):
        return target.suspended()
    return target.autocast(recipe)

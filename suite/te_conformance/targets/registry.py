"""The targets by name."""

from collections.abc import Callable

import torch

from te_conformance.machine.capabilities import WHY_NOT
from te_conformance.machine.description import Machine
from te_conformance.targets import ao
from te_conformance.targets.base import Target
from te_conformance.targets.scaled_mm import TorchTarget
from te_conformance.targets.te import TeTarget

TARGETS: dict[str, Callable[[torch.device], Target]] = {
    "te": TeTarget,
    "torch": TorchTarget,
    "torchao": ao.TorchaoTarget,
}


def why_unavailable(name: str, machine: Machine) -> str | None:
    if name == "torchao":
        return ao.import_problem() if machine.torchao else "torchao is not installed"
    return WHY_NOT["te"](machine) if name == "te" else None


def create(name: str, machine: Machine) -> Target:
    return TARGETS[name](torch.device("cuda" if machine.gpu else "cpu"))

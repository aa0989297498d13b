"""Finds a model's layers."""

from typing import Any

from torch import Tensor, nn

from te_conformance.audit.errors import AuditError
from te_conformance.audit.layers.base import Layer
from te_conformance.audit.layers.experts import Experts, holds_experts
from te_conformance.audit.layers.linear import Linear, Operation, Router
from te_conformance.audit.layers.modules import LibraryModule
from te_conformance.audit.libraries import library_of
from te_conformance.targets.te import fusible


def find(model: nn.Module) -> dict[str, Layer]:
    if not isinstance(model, nn.Module):
        raise AuditError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    layers: dict[str, Layer] = {}
    parts: set[nn.Module] = set()  # te.ops.Linear holds a BasicLinear.
    for name, module in model.named_modules():
        parent = model.get_submodule(name.rpartition(".")[0])
        if module not in parts and (layer := _layer(name, module, parent)):
            layers[name] = layer
            parts.update(module.modules() if isinstance(layer, Operation) else ())
    if not layers:
        raise AuditError(f"{type(model).__name__} has no linear layer that the audit knows")
    return layers


def main_output(output: Any) -> Tensor:
    """The first output. TE's layers may also return a bias or the norm's output."""
    return output if isinstance(output, Tensor) else output[0]


def _layer(name: str, module: nn.Module, parent: nn.Module) -> Layer | None:
    if library := library_of(module):
        return LibraryModule(name, module, "te", library)
    if isinstance(module, nn.Linear):
        return Linear(name, module, "nn.Linear")
    if hasattr(module, "nf") and any(k.__name__ == "Conv1D" for k in type(module).__mro__):
        return Linear(name, module, "Conv1D")
    if holds_experts(module):
        return Experts(name, module, "experts")
    operation = fusible.kind_of(module)
    if operation in ("Linear", "BasicLinear") or (operation and hasattr(module, "weight0")):
        sequential = parent if fusible.kind_of(parent) == "Sequential" else None
        return Operation(name, module, "te.ops", "te", sequential)
    return Router(name, module, "router") if _routes(module, parent) else None


def _routes(module: nn.Module, parent: nn.Module) -> bool:
    """Whether a module is a router: it has a matrix with one row for each sibling expert."""
    weight = module._parameters.get("weight")
    if weight is None or isinstance(module, nn.Embedding):
        return False
    experts: list[Any] = [sibling for sibling in parent.children() if holds_experts(sibling)]
    return weight.dim() == 2 and any(len(e.down_proj) == len(weight) for e in experts)

"""One forward and backward pass of a function that has several inputs or outputs."""

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


def differentiate(
    function: Callable[..., Tensors],
    inputs: Mapping[str, Tensor],
    incoming: Mapping[str, Tensor],
    frozen: Collection[str] = (),
) -> Tensors:
    """The outputs, and `grad(name)` of each input, on the CPU. `incoming` goes by output."""
    leaves = {name: x.detach().requires_grad_(name not in frozen) for name, x in inputs.items()}
    outputs = function(**leaves)
    reached = [name for name in incoming if outputs[name].requires_grad]
    torch.autograd.backward(
        [outputs[name] for name in reached], [incoming[name].to(outputs[name]) for name in reached]
    )
    results = outputs | {
        f"grad({name})": torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
        for name, leaf in leaves.items()
        if name not in frozen
    }
    return {name: result.detach().cpu() for name, result in results.items()}


def moved(tensors: Mapping[str, Tensor], to: torch.device | torch.dtype) -> Tensors:
    return {name: tensor.to(to, copy=True) for name, tensor in tensors.items()}


def transposed(x: Tensor) -> Tensor:
    """The same values, stored with the first axis last."""
    return x.transpose(0, -1).contiguous().transpose(0, -1)

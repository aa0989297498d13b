"""A layer and its optimizer. What they do with a checkpoint is part of the recording's format."""

import copy
import hashlib
from collections.abc import Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from te_conformance.spec.models import Sized
from te_conformance.targets.base import Parts, Target
from te_conformance.workloads.modules.problems import Problem
from te_conformance.workloads.recording.packing import repeated, sample

ADAM: dict[str, Any] = {"lr": 2**-9, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
# An optimizer treats all elements alike, so these few of each tensor stand for it.
UPDATED_ELEMENTS = 1024

Tensors = dict[str, Tensor]


class RecordedStep(TypedDict):
    results: Tensors
    """The output and the gradients, or samples of them."""
    digest: str
    """Of the whole results."""
    scaling: Tensors
    updated: Tensors


class Job:
    def __init__(self, target: Target, layer: Sized, weights: Tensors) -> None:
        self.target, self.layer = target, layer
        self.module = target.build(layer.spec, weights)
        found = dict(self.module.named_parameters())
        self.parameters = {name: found[name] for name in weights}
        parameters = list(self.parameters.values())
        self.optimizer: Any
        if isinstance(target, Parts):
            self.optimizer = target.part("FusedAdam")(parameters, master_weights=True, **ADAM)
        else:
            self.optimizer = _AdamWithMasters(parameters)

    def step(self, batch: Problem, seed: int, given: Tensors | None = None) -> RecordedStep:
        """The optimizer gets the `given` gradients, if any."""
        torch.manual_seed(seed)  # For stochastic rounding.
        whole = batch.run_on_device(self.target, self.module, self.layer.precision.recipe)
        results = {name: sample(tensor) for name, tensor in whole.items()}
        for name, parameter in self.parameters.items():
            gradient = (given or results)[f"grad({name})"].to(parameter.device, copy=True)
            parameter.grad = repeated(gradient, parameter.shape)
        self.optimizer.step()
        scaling = {
            f"{kind}({name})": value.to("cpu", copy=True)
            for name, state in self.target.scaling_state(self.module).items()
            for kind, value in (("amax", state.history[-1]), ("scale", state.scale))
        }
        return RecordedStep(
            results=results, digest=_digest(whole), scaling=scaling, updated=self.updated()
        )

    def moments(self) -> Tensors:
        """The optimizer's moments and master weights."""
        states = self.optimizer.state_dict()["state"]
        return {
            f"{kind}({name})": tensor
            for index, name in enumerate(self.parameters)
            for kind, tensor in states.get(index, {}).items()
        }

    def updated(self) -> Tensors:
        return on_the_host(
            {
                name: tensor.flatten()[:: tensor.numel() // UPDATED_ELEMENTS | 1]
                for name, tensor in (self.moments() | self.parameters).items()
            }
        )

    def state(self) -> Tensors:
        scaling = {
            f"{kind}({name})": value
            for name, state in self.target.scaling_state(self.module).items()
            for kind, value in (("scale", state.scale), ("amax history", state.history))
        }
        return on_the_host(scaling) | self.updated()


class _AdamWithMasters:
    """PyTorch's AdamW on FP32 copies, which it saves as TE's FusedAdam does."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.pairs = [(p, p.detach().to(torch.float32, copy=True)) for p in parameters]
        self.adam = torch.optim.AdamW([master for _, master in self.pairs], **ADAM)

    def step(self) -> None:
        for parameter, master in self.pairs:
            assert parameter.grad is not None
            master.grad = parameter.grad.float()
        self.adam.step()
        for parameter, master in self.pairs:
            parameter.detach().copy_(master)

    def state_dict(self) -> dict[str, Any]:
        saved = self.adam.state_dict()
        states = {i: s | {"master_param": self.pairs[i][1]} for i, s in saved["state"].items()}
        return saved | {"state": states}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.adam.load_state_dict(copy.deepcopy(saved))  # It would step the caller's tensors.
        for _, master in self.pairs:
            master.copy_(self.adam.state[master].pop("master_param"))


def _digest(tensors: Tensors) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def on_the_host(node: Any) -> Any:
    """A copy that later steps leave alone."""
    if isinstance(node, Tensor):
        return node.detach().to("cpu", copy=True)
    if isinstance(node, Mapping):
        return {key: on_the_host(value) for key, value in node.items()}
    return copy.deepcopy(node)

"""Steps of TE's optimizers. Each is judged from the state before it, so errors never add up."""

import io
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Measure
from te_conformance.judge.updates import SCALED_TO, judge_stored, rounding
from te_conformance.reference import optimizers
from te_conformance.reference.optimizers import State, Sum
from te_conformance.reference.scaling import fp32
from te_conformance.spec import Precision
from te_conformance.targets.base import Parts
from te_conformance.workloads.update.master_weights import is_quantized

Shapes = Sequence[Sequence[tuple[int, ...]]]
"""Of the parameters of each group."""

# The first group takes the constructor's settings. Kernels get FP32 numbers, so these are such.
_GROUPS: list[dict[str, Any]] = [
    {"lr": fp32(1e-2), "weight_decay": fp32(0.1), "betas": (fp32(0.9), fp32(0.95)), "eps": 2**-27},
    {"lr": fp32(3e-3), "weight_decay": 0.0, "betas": (fp32(0.8), fp32(0.999)), "eps": 2**-10},
    {"lr": fp32(2e-2), "weight_decay": 0.5, "betas": (0.0, fp32(0.99)), "eps": 2**-20},
]
_FORMULAS = {"FusedAdam": optimizers.adam, "FusedSGD": optimizers.sgd}


@dataclass(frozen=True)
class Setup:
    """An optimizer with its constructor's options, and the dtypes that it meets."""

    name: str
    precision: Precision
    options: Mapping[str, Any] = field(default_factory=dict)
    decoupled: torch.dtype | None = None
    """The dtype of each `decoupled_grad`, if the optimizer reads those."""
    mixed: bool = False
    """Whether every third parameter is in FP32, as a router's weight is."""
    optimizer: str = "FusedAdam"

    def __str__(self) -> str:
        return self.name


def packed(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Copies that lie end to end in one buffer for each dtype, as a trainer's shards do."""
    stretches = {}
    for dtype in {tensor.dtype for tensor in tensors}:
        flat = [tensor.flatten() for tensor in tensors if tensor.dtype == dtype]
        stretches[dtype] = iter(torch.cat(flat).to(device).split([len(part) for part in flat]))
    return [next(stretches[tensor.dtype]).view(tensor.shape) for tensor in tensors]


class Updates:
    """An optimizer over groups of parameters. `measures` grows with everything that it does."""

    def __init__(
        self, target: Parts, setup: Setup, groups: Sequence[Sequence[Tensor]], seed: int
    ) -> None:
        self.target, self.setup, self.groups = target, setup, groups
        self.parameters = [parameter for group in groups for parameter in group]
        self.generator = torch.Generator().manual_seed(seed + 1)
        zeros = [torch.zeros(p.shape, dtype=setup.decoupled or p.dtype) for p in self.parameters]
        self.gradients = packed(zeros, target.device)
        self.measures: list[Measure] = []
        self.count, self.lr_factor = 0, 1.0
        self.scaler: Any = None
        self.optimizer = self._construct()
        self.launch: Callable[[], object] = lambda: self.optimizer.step()
        self.states = self._read()
        if "master_weight_dtype" in setup.options or any(map(is_quantized, self.parameters)):
            self._start_inexact_masters()

    @staticmethod
    def of(target: Parts, setup: Setup, shapes: Shapes, seed: int) -> "Updates":
        generator, values = torch.Generator().manual_seed(seed), list[Tensor]()
        for index, shape in enumerate(shape for group in shapes for shape in group):
            dtype = torch.float32 if setup.mixed and index % 3 == 2 else setup.precision.dtype
            values.append((torch.randn(shape, generator=generator) / 8).to(dtype))
        parameters = map(nn.Parameter, packed(values, target.device))
        return Updates(target, setup, [[next(parameters) for _ in g] for g in shapes], seed)

    def step(
        self, absent: Collection[int] = (), zero: Collection[int] = (), overflow: bool = False
    ) -> None:
        """The parameters with these indices get no gradient, or one of zeros."""
        drawn = [self._draw(like) * (i not in zero) for i, like in enumerate(self.gradients)]
        self._give(drawn, absent)
        if overflow:
            self.gradients[-1].view(-1)[-1] = math.inf
        self.launch()
        self.count += not overflow
        before, self.states = self.states, self._read()
        settings = [s for group, s in zip(self.groups, _GROUPS, strict=False) for _ in group]
        for index in (i for i, parameter in enumerate(self.parameters) if parameter.numel()):
            if overflow or index in absent:
                self._judge_kept(index, before[index], "without a step")
            else:
                self._judge_step(index, before[index], drawn[index], settings[index])
        self._judge_dtypes()
        self.lr_factor /= 2
        for group in self.optimizer.param_groups:
            group["lr"] /= 2

    def resume(self, settings_of: "Updates | None" = None, later: int = 0) -> None:
        """Loads a new optimizer, with another's saved groups or `later` more steps counted."""
        saved = self.optimizer.state_dict()
        others = (settings_of or self).optimizer.state_dict()["param_groups"]
        saved["param_groups"] = [
            other | {"params": own["params"]} | ({"step": own["step"] + later} if later else {})
            for own, other in zip(saved["param_groups"], others, strict=True)
        ]
        torch.save(saved, file := io.BytesIO())
        self.optimizer, self.count = self._construct(), self.count + later
        self.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        before, self.states = self.states, self._read()
        for index, state in enumerate(before):
            self._judge_kept(index, state, "after loading")
        self._judge_dtypes()

    def capture(self) -> None:
        """Later steps replay a CUDA graph."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.optimizer.step()
        self.launch = graph.replay

    def scale_loss(self) -> None:
        """Later steps go through PyTorch's `GradScaler`."""
        self.scaler = torch.amp.GradScaler(self.target.device.type)
        self.launch = lambda: (self.scaler.step(self.optimizer), self.scaler.update())

    def _construct(self) -> Any:
        setup, is_adam = self.setup, self.setup.optimizer == "FusedAdam"
        names = ["lr", "weight_decay", *["betas", "eps"] * is_adam]
        defaults, *others = ({name: group[name] for name in names} for group in _GROUPS)
        if setup.options.get("capturable"):
            others = [group | {"lr": torch.tensor(group["lr"])} for group in others]
        groups = [{"params": list(g)} | s for g, s in zip(self.groups, [{}, *others], strict=False)]
        options = {**setup.options, **({"use_decoupled_grad": True} if setup.decoupled else {})}
        return self.target.part(setup.optimizer, *options)(groups, **defaults, **options)

    def _start_inexact_masters(self) -> None:
        """The first step would round them before it uses them, unseen."""
        for parameter in self.parameters:
            self.optimizer.initialize_state(parameter, False)
        before, self.states = self.states, self._read()
        for index, (old, new) in enumerate(zip(before, self.states, strict=True)):
            wanted = Sum.of(old["weight"])
            stored = rounding(wanted.value, self.parameters[index].dtype)
            at = f"parameter {index}"
            self.measures.append(judge_stored("first master", new["weight"], wanted, stored, at))

    def _draw(self, like: Tensor) -> Tensor:
        """Magnitudes span five decades, so that each group's epsilon matters to some."""
        exponents = torch.rand(like.shape, generator=self.generator) * -16
        return (torch.randn(like.shape, generator=self.generator) * exponents.exp2()).to(like.dtype)

    def _give(self, drawn: Sequence[Tensor], absent: Collection[int]) -> None:
        self.optimizer.zero_grad()
        attribute = "decoupled_grad" if self.setup.decoupled else "grad"
        for index, (parameter, buffer) in enumerate(
            zip(self.parameters, self.gradients, strict=True)
        ):
            buffer.copy_(drawn[index])
            if self.scaler:
                buffer.copy_(self.scaler.scale(buffer))
            if index not in absent:
                setattr(parameter, attribute, buffer)

    def _read(self) -> list[State]:
        saved, states = self.optimizer.state_dict()["state"], list[State]()
        for index, parameter in enumerate(self.parameters):
            state = {name: tensor.detach().cpu() for name, tensor in saved.get(index, {}).items()}
            weight, master = parameter.detach().float().cpu(), state.pop("master_param", None)
            if master is not None and parameter.dtype != torch.float32:
                in_halves = master.dtype == torch.int16
                state["parameter"] = weight
                weight = optimizers.with_remainder(weight, master) if in_halves else master
            states.append({n: t.double() for n, t in (state | {"weight": weight}).items()})
        return states

    def _dtype(self, name: str, parameter: Tensor) -> torch.dtype:
        """The dtype in which a part of the state must be kept."""
        options = self.setup.options
        mastered = options.get("master_weights") and parameter.dtype != torch.float32
        if name == "weight" and mastered:
            return options.get("master_weight_dtype", torch.float32)
        return options.get(f"{name}_dtype", torch.float32) if "exp_" in name else parameter.dtype

    def _judge_step(
        self, index: int, before: State, gradient: Tensor, group: Mapping[str, Any]
    ) -> None:
        parameter, got = self.parameters[index], self.states[index]
        settings = {**group, **self.setup.options, "lr": group["lr"] * self.lr_factor}
        wanted = _FORMULAS[self.setup.optimizer](before, gradient.double(), settings, self.count)
        if "parameter" in got and not is_quantized(parameter):
            wanted["parameter"] = wanted["weight"]
        at = f"step {self.count}, parameter {index}"
        for name, result in wanted.items():
            dtype = self._dtype(name, parameter)
            scaled = "exp_" in name or (name == "weight" and "parameter" in got)
            stored = rounding(result.value, dtype, scaled)
            if name == "weight" and self.setup.optimizer == "FusedSGD":  # It rounds the step too.
                stored += rounding(result.value - before["weight"], dtype)
            found = got.get(name, torch.full_like(stored, math.nan))
            self.measures.append(judge_stored(name, found, result, stored, at))
        why = "an optimizer only reads its gradients, or unscales them"
        self.measures.append(equal("gradient", self.gradients[index], gradient, why))

    def _judge_kept(self, index: int, before: State, when: str) -> None:
        for name, old in before.items():
            new = self.states[index].get(name, torch.full_like(old, math.nan))
            subject, at = f"{name} {when}", f"parameter {index}"
            if self._dtype(name, self.parameters[index]) in SCALED_TO:  # Its scale is found anew.
                self.measures.append(judge_stored(subject, new, Sum.of(old), 0, at))
            else:
                self.measures.append(equal(subject, new, old, f"nothing has updated {at}"))

    def _judge_dtypes(self) -> None:
        wrong = []
        for index, parameter in enumerate(self.parameters):
            for name, tensor in self.optimizer.state.get(parameter, {}).items():
                asked = self._dtype(name, parameter)
                if name == "master_param":
                    asked = self.setup.options.get("master_weight_dtype", torch.float32)
                    if self.setup.options.get("store_param_remainders"):
                        asked = torch.int16 if parameter.dtype == torch.bfloat16 else asked
                if (kept := torch.uint8 if is_quantized(tensor) else tensor.dtype) != asked:
                    wrong.append(f"{name} of parameter {index} is {kept}, not {asked}")
        why, where = "the options choose the state's precision and memory", "".join(wrong[:1])
        self.measures.append(Measure("state in other dtypes", len(wrong), why, high=0, where=where))

"""Notes each outermost call that a check makes into TE, or into `torch._scaled_mm`.

It knows kinds of call, and no names: a function, a module, an optimizer, a cast and a GEMM.
"""

import inspect
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from te_conformance.repro.calls import Call
from te_conformance.repro.script import AUTOCAST, RECIPES, TE, recipe_source
from te_conformance.spec import Recipe
from te_conformance.targets.base import Target

# The three GEMMs of a linear layer are judged together.
LAST_CALLS = 3
MOST_STEPS = 16
_QUANTIZERS = [
    "import transformer_engine_torch as tex",
    "from transformer_engine.pytorch.tensor import float8_tensor as fp8",
]


class Spy:
    def __init__(self, target: Target) -> None:
        self.target, self.patches = target, ExitStack()
        self.calls: deque[Call] = deque(maxlen=LAST_CALLS)
        self.made: dict[int, tuple[object, Any, Any]] = {}
        """By its id, each module or optimizer with its constructor's arguments."""
        self.histories: dict[int, Call] = {}
        self.watched: set[type] = set()
        self.recipe: Recipe | None = None
        self.is_inside = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self.patches:
            if self.target.name == "te":
                self._watch_te()
            else:
                self._patch(torch, "_scaled_mm", partial(self._function, "torch._scaled_mm", []))
            yield

    def suspects(self) -> list[Call]:
        """The calls that may have computed what is judged now, the last first."""
        calls = list(reversed(self.calls))
        return calls[:1] if any(call.has_state for call in calls) else calls

    def _watch_te(self) -> None:
        target: Any = self.target
        part, autocast = target.part, target.autocast

        def watched_part(name: str, *arguments: str) -> Any:
            found = part(name, *arguments)
            if inspect.isclass(found):
                self._watch_class(found)
            elif inspect.isfunction(found) or inspect.ismethod(found):
                homes = (m for m, module in list(sys.modules.items()) if _has(module, name, found))
                imports = [f"from {min(homes, key=len)} import {name}"]
                return self._outermost(found, partial(self._function, name, imports))
            return found

        @contextmanager
        def watched_autocast(recipe: Recipe | None) -> Iterator[None]:
            with autocast(recipe), mock.patch.object(self, "recipe", recipe):
                yield

        self.patches.enter_context(mock.patch.object(target, "part", watched_part))
        self.patches.enter_context(mock.patch.object(target, "autocast", watched_autocast))
        self._patch(target, "cast", self._cast)
        self._patch(target, "gemm", self._gemm)
        for kind in filter(inspect.isclass, list(vars(target.te).values())):
            self._watch_class(kind)

    def _watch_class(self, kind: type) -> None:
        if issubclass(kind, nn.Module | torch.optim.Optimizer) and kind not in self.watched:
            self.watched.add(kind)
            self._patch(kind, "__init__", self._construction)
            if issubclass(kind, nn.Module):
                self._patch(kind, "__call__", self._module)
            else:
                self._patch(kind, "step", self._step)

    def _patch(self, owner: Any, name: str, describe: Callable[..., Call | None]) -> None:
        watched = self._outermost(getattr(owner, name), describe)
        self.patches.enter_context(mock.patch.object(owner, name, watched))

    def _outermost(self, function: Any, describe: Callable[..., Call | None]) -> Any:
        @wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self.is_inside:
                return function(*args, **kwargs)
            with mock.patch.object(self, "is_inside", True):
                if (call := describe(*args, **kwargs)) is None:
                    return function(*args, **kwargs)
                self._add(call, [*args, *kwargs.values()])
                try:
                    call.watch(outputs := function(*args, **kwargs))
                except Exception as error:
                    call.raised = error
                    raise
                return outputs

        return watched

    def _add(self, call: Call, arguments: list[Any]) -> None:
        is_computed = any(isinstance(a, Tensor) and a.grad_fn for a in arguments)
        if is_computed and any(other.callee != call.callee for other in self.calls):
            call.obstacle = "it chains several calls, and an earlier one may be the wrong one"
        self.calls.append(call)

    def _construction(self, made: object, /, *args: Any, **kwargs: Any) -> None:
        self.made[id(made)] = made, args, kwargs

    def _function(self, name: str, imports: list[str], /, *args: Any, **kwargs: Any) -> Call:
        call = Call(name, imports, _switches())
        call.lines = [f"outputs = {name}({call.arguments(args, kwargs)})"]
        return call

    def _module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Call:
        """A module's call with its earlier calls, on which delayed scales and caches depend."""
        call = self._of_an_object(module, [TE, RECIPES])
        _, sizes, options = self.made.get(id(module), (None, (), {}))
        call.setup.append(f"module = {call.callee}({call.arguments(sizes, options)})")
        call.setup += ["module.eval()"] * (not module.training) + [AUTOCAST] * bool(self.recipe)
        named = [(name, p) for name, p in module.named_parameters() if p.numel()]
        for name, parameter in named:
            call.source(parameter.detach(), name)
        call.results = [f'module.get_parameter("{name}").grad' for name, _ in named]
        call.lines = [
            "module.zero_grad()",
            "for name, parameter in module.named_parameters():",
            "    parameter.data.copy_(given.get(name, parameter))",
            *([f"with autocast({recipe_source(self.recipe)}):"] if self.recipe else []),
            "    " * bool(self.recipe) + f"outputs = module({call.arguments(args, kwargs)})",
        ]
        if earlier := self.histories.get(id(module)):
            call.history = [*earlier.history, *call.history][-MOST_STEPS:]
            if earlier.obstacle or earlier.lines != call.lines or len(call.history) == MOST_STEPS:
                call.obstacle = "it follows a module through many calls, or different ones"
        self.histories[id(module)] = call
        return call

    def _step(self, optimizer: Any, /, *args: Any, **kwargs: Any) -> Call:
        call, state = self._of_an_object(optimizer, []), optimizer.state_dict()
        groups = [group["params"] for group in optimizer.param_groups]
        parameters = [parameter for group in groups for parameter in group]
        options = self.made.get(id(optimizer), (None, (), {}))[2]
        attribute = "decoupled_grad" if options.get("use_decoupled_grad") else "grad"
        call.history[0] = torch.utils._pytree.tree_map_only(
            Tensor,
            lambda tensor: tensor.detach().to("cpu", copy=True),
            {"groups": groups, "gradients": [getattr(p, attribute, None) for p in parameters]}
            | {"state": state},
        )
        call.lines = [
            'groups = [{"params": list(map(torch.nn.Parameter, g))} for g in given["groups"]]',
            'parameters = [parameter for group in groups for parameter in group["params"]]',
            f"optimizer = {call.callee}(groups, {call.arguments((), options)})",
            'optimizer.load_state_dict(given["state"])',
            'for parameter, gradient in zip(parameters, given["gradients"]):',
            f"    parameter.{attribute} = gradient",
            f"optimizer.step({call.arguments(args, kwargs)})",
            'state = optimizer.state_dict()["state"]',
        ]
        parts = ("master_param", "exp_avg", "exp_avg_sq", "momentum_buffer")
        call.results = [f"parameters[{index}]" for index in range(len(parameters))]
        call.results += [
            f'state.get({index}, {{}}).get("{part}")'
            for index in range(len(parameters))
            for part in parts
        ]
        return call

    def _cast(self, x: Tensor, format: str, scale: Tensor | None = None) -> Call:
        call, kind = Call("cast", [TE, *_QUANTIZERS]), f"tex.DType.kFloat8{format}"
        quantizer = f"fp8.Float8CurrentScalingQuantizer({kind}, device)"
        if scale is not None:
            given = call.source(scale.reshape(1), "scale")
            quantizer = f"fp8.Float8Quantizer({given}, torch.zeros(1, device=device), {kind})"
        call.lines = [f"quantizer = {quantizer}", f"cast = quantizer({call.source(x, 'x')})"]
        values = f"view(torch.float8_{'e4m3fn' if format == 'E4M3' else 'e5m2'})"
        call.results = [f"cast._data.{values}", "cast._scale_inv", 'getattr(quantizer, "amax", 0)']
        call.results.append(
            f"(cast._data if cast._transpose is None else cast._transpose.T).{values}"
        )
        return call

    def _gemm(self, a: Tensor, b: Tensor, formats: Any, fast: bool = False) -> Call:
        extensions = "from transformer_engine.pytorch.cpp_extensions import general_gemm"
        call = Call("general_gemm", [TE, *_QUANTIZERS, extensions])
        call.lines = [f"a, b = {call.arguments((a, b), {})}"]
        for name, format in zip("ab", formats or (), strict=False):
            state = "torch.ones(1, device=device), torch.zeros(1, device=device)"
            cast = f"fp8.Float8Quantizer({state}, tex.DType.kFloat8{format})({name})"
            call.lines.append(f"{name} = {cast}")
        options = f"out_dtype={a.dtype}, use_split_accumulator={not fast}"
        gemm = sys.modules["transformer_engine.pytorch.cpp_extensions"].general_gemm
        if "workspace" in inspect.signature(gemm).parameters:
            options += ", workspace=te.module.base.get_workspace()"
        call.lines.append(f"product = general_gemm(b, a, {options})[0]")
        call.results = ["product"]
        return call

    def _of_an_object(self, made: object, imports: list[str]) -> Call:
        name = type(made).__name__
        homes = [m for m, module in list(sys.modules.items()) if _has(module, name, type(made))]
        imports = [*imports, f"from {min(homes, key=len)} import {name}"]
        obstacle = "" if id(made) in self.made else "its module is a copy, or was made earlier"
        return Call(name, imports, _switches(), has_state=True, obstacle=obstacle)


def _has(module: Any, name: str, value: object) -> bool:
    names = getattr(module, "__dict__", {})
    return names.get(name) is value and names["__name__"].startswith("transformer_engine")


def _switches() -> list[str]:
    """The line that sets the `NVTE_*` variables which choose attention's backend."""
    chosen = {n: v for n, v in os.environ.items() if n.startswith("NVTE_") and n.endswith("_ATTN")}
    return [f"os.environ.update({chosen})"] * bool(chosen)

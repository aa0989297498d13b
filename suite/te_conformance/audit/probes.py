"""One layer's hooks, which sample its operands and see whether it ran in FP8."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from te_conformance.audit import libraries, readings
from te_conformance.audit.gemm_spy import GemmSpy
from te_conformance.audit.layers import main_output
from te_conformance.audit.layers.base import Layer, Tensors
from te_conformance.audit.switches import Switch
from te_conformance.spec import OPERANDS, PRECISIONS, Format, Operand, Recipe
from te_conformance.targets.scaled_mm import linear
from te_conformance.targets.te import TeTarget, fusible, meta

_USUAL = Recipe("current")


class _Casting(NamedTuple):
    recipe: Recipe
    delayed_scales: Tensors

    def block_of(self, operand: Operand) -> tuple[int, int] | None:
        if (blocks := self.recipe.blocks) is None:
            return None
        return blocks.width if operand == "weight" and blocks.square_weights else 1, blocks.width


class Probe:
    """If the layer is called repeatedly in a step, the sample with the largest amax is kept."""

    def __init__(
        self, layer: Layer, count: Callable[[bool, int], None], assumed: Recipe | None
    ) -> None:
        self.layer, self._count, self._assumed = layer, count, assumed
        self.samples: Tensors = {}
        self.formats: dict[str, Format] = {}
        self._scales: Tensors = {}
        self._spy, self._spying, self._attached = GemmSpy(), ExitStack(), False

    def attach(self, hooks: ExitStack) -> None:
        module, self._attached = self.layer.module, True
        hooks.enter_context(self.layer.exposed())
        hooks.enter_context(module.register_forward_pre_hook(self._before, prepend=True))
        hooks.enter_context(
            module.register_forward_hook(self._after, with_kwargs=True, always_call=True)
        )
        hooks.callback(self._detach)

    def _detach(self) -> None:
        self._spying.close()  # After a KeyboardInterrupt, torch calls no hook.
        self._attached = False

    @property
    def _switch(self) -> Switch | None:
        return forward if isinstance(forward := self.layer.module.forward, Switch) else None

    def _engine(self) -> nn.Module | None:
        return switch.engine(switch.precision) if (switch := self._switch) else self.layer.module

    def _delayed_scales(self) -> Tensors:
        engine, switch = self._engine(), self._switch
        if engine is None or (switch and switch.precision != "fp8_delayed"):
            return {}
        if fusible.kind_of(engine):
            return fusible.delayed_scales(engine, list(self.layer.weights()))
        if library := libraries.library_of(engine):
            states = libraries.target_named(library, self.layer.device).scaling_state(engine)
            return {operand: state.scale for operand, state in states.items()}
        return {}

    def _recipe_that_ran(self) -> Recipe | None:
        engine, switch = self._engine(), self._switch
        if engine is not None and meta.kind_of(engine):
            return meta.last_recipe(engine)
        if engine is not None and fusible.kind_of(engine):
            return TeTarget.active_recipe()
        asked = PRECISIONS[switch.precision].recipe if switch else linear.active_recipe()
        emulated = asked is not None and asked.blocks is not None and self._spy.saw_cast
        return (asked or _USUAL) if self._spy.saw_fp8 or emulated else None

    def _casting(self, ran: Recipe | None) -> _Casting:
        """A layer that the guard has taken out of FP8 is measured under its planned recipe."""
        planned = PRECISIONS[switch.planned].recipe if (switch := self._switch) else None
        recipe = self._assumed or ran or planned or _USUAL
        delayed = ran is not None and ran.scaling == recipe.scaling == "delayed"
        return _Casting(recipe if recipe.bits == 8 else _USUAL, self._scales if delayed else {})

    def _before(self, *_: object) -> None:
        self._scales = {operand: s.clone() for operand, s in self._delayed_scales().items()}
        self._spy.saw_fp8 = self._spy.saw_cast = False
        engine = self._engine()
        if engine is None or not (meta.kind_of(engine) or fusible.kind_of(engine)):
            self._spying.enter_context(self._spy)

    @torch.no_grad()
    def _after(self, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self._spying.close()
        if output is None or not (y := main_output(output)).numel():
            return
        call, ran = self.layer.call(args, kwargs), self._recipe_that_ran()
        if not sum(call.groups):
            return
        self._count(ran is not None, self.layer.flops(call))
        (forward, backward), casting = self.layer.operands(call), self._casting(ran)
        self._sample(forward, casting)
        if y.requires_grad:
            on_gradient(y, partial(self._backward, backward, casting))

    @torch.no_grad()
    def _backward(
        self, backward: Callable[[Tensor], Tensors], casting: _Casting, dy: Tensor
    ) -> None:
        if self._attached:
            self._sample(backward(dy), casting)

    def _sample(self, tensors: Tensors, casting: _Casting) -> None:
        for name, x in tensors.items():
            operand = next(operand for operand in OPERANDS if name.endswith(operand))
            new = readings.sample(x, casting.delayed_scales.get(name), casting.block_of(operand))
            old = self.samples.get(name)
            self.samples[name] = new if old is None else readings.larger(old, new)
            self.formats[name] = casting.recipe.format_of(operand)


def on_gradient(y: Tensor, use: Callable[[Tensor], None]) -> None:
    """Hooks the base tensor if possible: an in-place op, such as ReLU, drops a view's hooks."""
    base, shape = y._base, y.shape
    whole = base is not None and base.numel() == y.numel() and y.is_contiguous()
    hooked = base if base is not None and whole and base.grad_fn else y
    hooked.register_hook(lambda dy: None if dy is None else use(dy.reshape(shape)))

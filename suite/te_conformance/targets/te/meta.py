"""Reads `fp8_meta`, where a TE module keeps its FP8 state. Its layout is private to TE."""

from typing import Any

from torch import Tensor, nn

from te_conformance.spec import Recipe
from te_conformance.spec.te_names import RECIPE_CLASSES
from te_conformance.targets.base import ScalingState

Slots = dict[str, tuple[str, int]]

_FORWARD, _BACKWARD = "scaling_fwd", "scaling_bwd"
_PACKAGE = "transformer_engine.pytorch.module."
_KINDS = {"Linear", "LayerNormLinear", "LayerNormMLP", "GroupedLinear"}


def kind_of(module: nn.Module) -> str | None:
    """Which of TE's modules with GEMMs this is, if any. It does not import TE."""
    from_te = (k for k in type(module).__mro__ if k.__module__.startswith(_PACKAGE))
    return next((kind.__name__ for kind in from_te if kind.__name__ in _KINDS), None)


def scaling_state(module: nn.Module, version: tuple[int, ...]) -> dict[str, ScalingState]:
    states = {}
    for path, part in module.named_modules():
        for operand, (direction, slot) in _slots(part, version).items():
            state = _meta(part).get(direction)
            if state is not None and hasattr(state, "amax_history"):
                name = f"{path}.{operand}".lstrip(".")
                states[name] = ScalingState(state.scale[slot], state.amax_history[:, slot])
    return states


def last_recipe(module: nn.Module) -> Recipe | None:
    """That of the module's last forward pass. TE's GEMMs bypass torch's dispatcher."""
    return described(_meta(module)["recipe"]) if module.fp8 else None


def described(recipe: Any) -> Recipe:
    """The scaling and format of one of TE's recipes. A custom one counts as current scaling."""
    kinds = {kind.__name__ for kind in type(recipe).__mro__}
    scaling = next((name for name, kind in RECIPE_CLASSES.items() if kind in kinds), "current")
    return Recipe(scaling, recipe.fp8_format.name if hasattr(recipe, "fp8_format") else "HYBRID")


def is_quantized(x: Tensor) -> bool:
    return hasattr(x, "_quantizer")


def allow_new_scales(module: nn.Module) -> None:
    """Makes TE register the module for amax updates again.

    TE registers it only once, and current scaling discards the registered state, so the scales
    would stay at 1 after a return to delayed scaling.
    """
    _meta(module).pop("buffer_index_and_autocast_key", None)


def _meta(module: nn.Module) -> dict[str, Any]:
    return getattr(module, "fp8_meta", {})


def _slots(module: Any, version: tuple[int, ...]) -> Slots:
    match kind_of(module):
        case None:
            return {}
        case "LayerNormMLP":
            early: dict[object, tuple[int, int]] = {(2, 1): (1, 3), (2, 2): (1, 3), (2, 3): (1, 0)}
            fc1_gradient, fc2_gradient = early.get(version, (0, 2))
            return _gemm("fc1_", 0, 1, fc1_gradient) | _gemm("fc2_", 3, 4, fc2_gradient)
        case "GroupedLinear":
            count, slots = module.num_gemms, Slots()
            for i in range(count):
                places = (i, count + i, i) if version < (2, 3) else (3 * i, 3 * i + 1, 2 * i)
                slots |= _gemm(f"group{i}_", *places)
            return slots
        case _:
            return _gemm("", 0, 1, 0)


def _gemm(prefix: str, input: int, weight: int, gradient: int) -> Slots:
    return {
        f"{prefix}input": (_FORWARD, input),
        f"{prefix}weight": (_FORWARD, weight),
        f"{prefix}gradient": (_BACKWARD, gradient),
    }

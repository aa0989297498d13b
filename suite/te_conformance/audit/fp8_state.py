"""Restores a model's FP8 state, so that its training goes on as if it had not been audited."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from te_conformance.targets.scaled_mm.casts import Caster


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Another recipe replaces a module's state objects, and a step updates their tensors in place.

    TE's global amax buffers refer to those tensors, so `load_state_dict` could not restore them.
    """
    owners = [module for module in model.modules() if _has_fp8_state(module)]
    contents = [(each, dict(each)) for module in owners for each in _nested(vars(module))]
    states = [v for each, _ in contents for v in each.values() if hasattr(v, "amax_history")]
    values = [(x, x.clone()) for state in states for x in (state.scale, state.amax_history)]
    try:
        yield
    finally:
        for each, content in contents:
            each.clear()
            each.update(content)
        for x, value in values:
            x.data.copy_(value)


def _has_fp8_state(module: nn.Module) -> bool:
    from_te = any(kind.__module__.startswith("transformer_engine") for kind in type(module).__mro__)
    return from_te or isinstance(module, Caster)


def _nested(attributes: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
    yield attributes
    for value in attributes.values():
        if type(value) is dict:
            yield from _nested(value)

"""TE's public functions and classes by name, wherever a release keeps them."""

import inspect
from importlib import import_module
from typing import Any

from te_conformance.targets.base import Missing

_HOMES = (
    *(".", ".optimizers", ".tensor.utils", ".distributed", ".router", ".permutation"),
    *(
        ".attention",
        ".attention.rope",
        ".attention.inference",
        ".dot_product_attention.inference",
        ".dot_product_attention.rope",
        "..common.recipe",
    ),
)


def find(name: str, *arguments: str) -> Any:
    for home in _HOMES:
        try:
            found = getattr(import_module(home, "transformer_engine.pytorch"), name)
        except (ModuleNotFoundError, AttributeError):
            continue
        # Some releases publish an autograd function's `apply`, which names no arguments.
        declared = getattr(getattr(found, "__self__", None), "forward", found)
        for argument in (a for a in arguments if a not in inspect.signature(declared).parameters):
            raise Missing(f"{name}({argument})")
        return found
    raise Missing(name)


def is_importable(name: str) -> bool:
    home, _, attribute = name.rpartition(".")
    try:
        return hasattr(import_module(f".{home}", "transformer_engine.pytorch"), attribute)
    except ImportError:
        return False

"""The names that TE 2.9 changed. Each is looked up by what the installed TE has."""

import inspect
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any


def autocast(recipe: object = None, **options: bool) -> AbstractContextManager[object]:
    if _has_the_new_names():
        return _te().autocast(recipe=recipe, **options)
    return _te().fp8_autocast(fp8_recipe=recipe, **options)


def state_manager() -> Any:
    module = "quantization" if _has_the_new_names() else "fp8"
    return import_module(f"transformer_engine.pytorch.{module}").FP8GlobalStateManager


def model_init_name() -> str:
    return "quantized_model_init" if _has_the_new_names() else "fp8_model_init"


def graph_options(recipe: object, cached: bool) -> dict[str, object]:
    """For `make_graphed_callables`."""
    names = ("enabled", "recipe", "cache_quantized_params")
    if "recipe" not in inspect.signature(_te().make_graphed_callables).parameters:
        names = ("fp8_enabled", "fp8_recipe", "fp8_weight_caching")
    return dict(zip(names, (recipe is not None, recipe, cached), strict=True))


def _has_the_new_names() -> bool:
    return hasattr(_te(), "autocast")


def _te() -> Any:
    return import_module("transformer_engine.pytorch")

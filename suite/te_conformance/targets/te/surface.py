"""Reads what the installed TE offers: its public names, their arguments, and its switches."""

import enum
import inspect
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

NAMESPACES = {
    "": "pytorch",
    "ops.": "pytorch.ops",
    "optimizers.": "pytorch.optimizers",
    "recipe.": "common.recipe",
}
"""For each prefix of a name, the part of TE that has it."""
SUBMODULES = ("attention.rope", "router", "tensor.utils")
"""Trainers import functions from these too. Older releases lack some."""
_FOREIGN = {*sys.stdlib_module_names, "packaging", "pydantic", "torch"}
_OPERATION_BASES = {"BasicOperation", "FusedOperation"}
# A whole string that is not being assigned to.
_SWITCH = re.compile(r"""["'](NVTE_\w+)["'](?!\] = )""")


def version() -> str:
    return import_module("transformer_engine").__version__


def entries() -> list[str]:
    """Such as `Linear`, `Linear(bias)`, `Linear.forward(inp)` and `NVTE_FLASH_ATTN`."""
    found = names()
    calls = found | {f"{name}.forward": kind.forward for name, kind in with_forward(found)}
    arguments = [f"{name}({p})" for name, thing in calls.items() for p in parameters(thing)]
    return [*found, *arguments, *switches()]


def names() -> dict[str, Any]:
    exported = {
        prefix + name: thing
        for prefix, part in NAMESPACES.items()
        for name, thing in vars(_import(part)).items()
        if not (name.startswith("_") or inspect.ismodule(thing) or _package(thing) in _FOREIGN)
    }
    return exported | {name: f for part in SUBMODULES for name, f in _functions_of(part)}


def _functions_of(part: str) -> Iterator[tuple[str, Any]]:
    with suppress(ModuleNotFoundError):
        module = _import(f"pytorch.{part}")
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__ and not name.startswith("_"):
                yield f"{part}.{name}", function


def with_forward(public: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The classes with a `forward` of TE's, other than the one that all operations inherit."""
    for name, kind in public.items():
        bases = kind.__mro__ if inspect.isclass(kind) else ()
        owner = next((base for base in bases if "forward" in vars(base)), object)
        if is_python_of_te(owner) and (owner is kind or owner.__name__ not in _OPERATION_BASES):
            yield name, kind


def parameters(thing: Any) -> dict[str, inspect.Parameter]:
    """Compiled functions and enumerations have none to read."""
    if not is_python_of_te(thing) or isinstance(thing, enum.EnumMeta):
        return {}
    try:
        found = inspect.signature(thing).parameters
    except (TypeError, ValueError):
        return {}
    return {name: parameter for name, parameter in found.items() if name != "self"}


def switches() -> list[str]:
    folders = (Path(_import(NAMESPACES[prefix]).__file__).parent for prefix in ("", "recipe."))
    sources = (p for folder in folders for p in folder.rglob("*.py") if p.name != "setup.py")
    return sorted({name for path in sources for name in _SWITCH.findall(path.read_text("utf-8"))})


def is_python_of_te(thing: object) -> bool:
    return _package(thing) == "transformer_engine"


def _package(thing: object) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def _import(part: str) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Under `-W error` a warning would look like breakage.
        return import_module(f"transformer_engine.{part}")

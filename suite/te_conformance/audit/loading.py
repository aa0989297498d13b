"""Gets the model, batches and loss from the function that a user names."""

import importlib
import importlib.util
import sys
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from te_conformance.audit.errors import AuditError
from te_conformance.audit.trials import Loss


def load(name: str, most_batches: int) -> tuple[nn.Module, list[Any], Loss]:
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        raise AuditError(f"{name!r} is neither package.module:function nor file.py:function")
    module = _from_file(Path(source)) if source.endswith(".py") else _from_package(source)
    function = getattr(module, attribute, None)
    if not callable(function):
        raise AuditError(f"{source} has no function {attribute!r}")
    match function():
        case (nn.Module() as model, batches, loss) if callable(loss) and _iterates(batches):
            return model, list(islice(batches, most_batches)), loss
        case other:
            parts = other if isinstance(other, tuple) else [other]
            got = ", ".join(type(part).__name__ for part in parts)
            raise AuditError(f"{name} must return (model, batches, loss), not ({got})")


def _iterates(batches: object) -> bool:
    """Map-style torch datasets have `__getitem__` but no `__iter__`."""
    return isinstance(batches, Iterable) or hasattr(batches, "__getitem__")


def _from_file(path: Path) -> ModuleType:
    name = "te_conformance_audited" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise AuditError(f"there is no file {path}")
    sys.path.insert(0, str(path.resolve().parent))  # As `python file.py` does.
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _from_package(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise AuditError(f"{name!r} is neither a module name nor a .py file")
    sys.path.insert(0, str(Path.cwd()))  # As `python -m` does.
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module exists, and one of its imports does not.
        raise AuditError(f"there is no module {name!r} here or in site-packages") from error

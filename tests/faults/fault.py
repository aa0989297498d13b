"""What a fault is, and the helpers that faults are written with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pkgutil import resolve_name

SCALED_MM = "torch._scaled_mm"
KERNELS = "TE stand-in"
TE_PYTHON = "TE's Python"
TORCH_TARGET = "torch target"


@dataclass(frozen=True)
class Fault:
    name: str
    place: str
    description: str
    plant: Callable[[], None]

    @property
    def target(self):
        return "te" if self.place in (KERNELS, TE_PYTHON) else "torch"


CATALOGUE: dict[str, Fault] = {}


def fault(place, wrapping):
    """Declares `function(original, *args)`, which replaces `module:attribute` when planted."""

    def declare(function):
        name = function.__name__
        CATALOGUE[name] = Fault(name, place, function.__doc__, lambda: wrap(wrapping, function))
        return function

    return declare


def wrap(path, function):
    module, _, attribute = path.partition(":")
    *owners, name = attribute.split(".")
    owner = resolve_name(f"{module}:{'.'.join(owners)}")
    original = getattr(owner, name)

    @wraps(original)
    def faulty(*args, **kwargs):
        return function(original, *args, **kwargs)

    unbound = isinstance(vars(owner).get(name), classmethod | staticmethod)
    setattr(owner, name, staticmethod(faulty) if unbound else faulty)

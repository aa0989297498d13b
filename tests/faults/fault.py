"""What a fault is, and the helpers that faults are written with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from pkgutil import resolve_name

SCALED_MM = "torch._scaled_mm"
TORCH = "PyTorch"
KERNELS = "TE stand-in"
TE_PYTHON = "TE's Python"
TORCH_TARGET = "torch target"


@dataclass(frozen=True)
class Fault:
    name: str
    place: str
    description: str
    plant: Callable[[], None]
    aimed_at: tuple[str, ...]
    """If it names checks, only those run, and each must catch it."""
    options: tuple[str, ...] = ()
    """For ci/te-on-cpu, such as a card."""

    @property
    def target(self):
        return "te" if self.place in (KERNELS, TE_PYTHON) else "torch"


CATALOGUE: dict[str, Fault] = {}


def fault(place, wrapping, *aimed_at, options=()):
    """Declares `function(original, *args)`, which replaces `module:attribute` when planted."""

    def declare(function):
        name, plant = function.__name__, partial(wrap, wrapping, function)
        CATALOGUE[name] = Fault(name, place, function.__doc__, plant, aimed_at, options)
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

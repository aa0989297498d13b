"""Wraps TE's public callables and the environment, and logs what TE is given from outside."""

import inspect
import os
import sys
from functools import cache, wraps

import torch

from te_conformance.targets.te import surface

LOG = "TE_SPY_LOG"
"""The variable that names the log. It is a file, so that ranks can add to it."""
_TE = "transformer_engine"
_GO_BETWEENS = {*sys.stdlib_module_names, "torch", "te_spy"}
_ITS_COMPILED_PART = {"te_stand_in", "simulated_gpu"}


@cache
def install():
    _watch_environment()
    public = surface.names()
    for name, kind in list(surface.with_forward(public)):
        if inspect.isfunction(inspect.getattr_static(kind, "forward")):
            kind.forward = _watched(f"{name}.forward", kind.forward, kind.forward, kind)
    for name, thing in public.items():
        if not surface.is_python_of_te(thing):
            continue
        if inspect.isfunction(thing):
            _replace_everywhere(thing, _watched(name, thing, thing))
        elif inspect.isclass(thing) and _is_built_by_init(thing):
            thing.__init__ = _watched(name, thing.__init__, thing, thing)


def _is_built_by_init(kind):
    return kind.__new__ is object.__new__ and inspect.isfunction(kind.__init__)


def _replace_everywhere(old, new):
    for module in [module for name, module in sys.modules.items() if name.split(".")[0] == _TE]:
        vars(module).update({name: new for name, thing in vars(module).items() if thing is old})


def _watched(name, function, described_by, kind=None):
    parameters = surface.parameters(described_by)

    @wraps(function)
    def spy(*args, **kwargs):
        result = function(*args, **kwargs)  # A call that TE refuses checks nothing.
        if torch.compiler.is_compiling() or (kind and type(args[0]) is not kind):
            return result
        if _caller() not in {_TE, *_ITS_COMPILED_PART}:
            given = _unusual(parameters, args[bool(kind) :], kwargs)
            _log(name.removesuffix(".forward"), *(f"{name}({argument})" for argument in given))
        return result

    return spy


def _unusual(parameters, args, kwargs):
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        kwargs = {k: v for k, v in kwargs.items() if k in parameters}  # Recipes drop the others.
    given = inspect.Signature(parameters.values()).bind_partial(*args, **kwargs).arguments
    return [name for name, value in given.items() if _differs(value, parameters[name].default)]


def _differs(value, default):
    if isinstance(value, torch.device):
        return value.type != str(default)
    return default is inspect.Parameter.empty or torch.is_tensor(value) or value != default


def _watch_environment():
    kind, set_by_te = type(os.environ), set()
    get, put = kind.__getitem__, kind.__setitem__

    def spy_get(environment, key):
        value = get(environment, key)
        if _is_switch(key) and _caller() == _TE and (key, value) not in set_by_te:
            _log(f"{key}={value}")
        return value

    def spy_put(environment, key, value):
        if _is_switch(key):
            (set_by_te.add if _caller() == _TE else set_by_te.discard)((key, value))
        put(environment, key, value)

    kind.__getitem__, kind.__setitem__ = spy_get, spy_put


def _is_switch(key):
    return isinstance(key, str) and key.startswith("NVTE_") and not torch.compiler.is_compiling()


def _caller():
    """The package that made this call, looking through wrappers such as `nn.Module.__call__`."""
    frame = sys._getframe()
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _GO_BETWEENS:
            return package
        frame = frame.f_back
    return _TE


def _log(*entries):
    with open(os.environ[LOG], "a") as log:
        log.write("".join(f"{entry}\n" for entry in entries))

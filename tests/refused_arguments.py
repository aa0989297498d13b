"""Makes TE drop each argument of the grid in turn, or refuse it under FP8. A row must turn red.

`ci/refusals` runs it.
"""

import inspect
from contextlib import closing
from functools import wraps
from importlib import import_module
from operator import attrgetter

import pytest
import torch

from te_conformance.known_issues.excuses import Excuses
from te_conformance.known_issues.running import Scripts
from te_conformance.known_issues.stacks import Stack
from te_conformance.spec.grid import committed
from te_conformance.spec.operations import Chain
from te_conformance.spec.options import NORMS, OPS
from te_conformance.spec.te_names import SPELLINGS, recipe_call
from te_conformance.store import known_issues, unsupported
from te_conformance.store.unsupported import Unsupported
from te_conformance.targets.te import TeTarget
from te_conformance.workloads.grid.blocks import layer_of
from te_conformance.workloads.grid.search import Search

te = import_module("transformer_engine.pytorch")
VERSION = import_module("transformer_engine").__version__
STATE = te.quantization.FP8GlobalStateManager
# The arguments of TE's functions that uses give.
OF_USES = {
    "is_first_microbatch": ("{module}.forward", "is_first_microbatch"),
    "use_reentrant:False": ("checkpoint", "use_reentrant"),
    "make_graphed_callables": ("make_graphed_callables", "cache_quantized_params"),
    "get_cpu_offload_context": ("get_cpu_offload_context", "offload_weights"),
    "quantized_model_init": ("quantized_model_init", "recipe"),
}


def keywords(row):
    """Each function that the row calls by its path in TE, with each argument that it names."""
    layer = layer_of(row)
    init, call = layer.init, layer.call
    init |= {"device": None, "params_dtype": None}
    if row.module in OPS:
        steps = Chain(row.module, init).steps()
        yield from ((f"ops.{step.kind}.__init__", name) for step in steps for name in step.options)
    else:
        spelling = SPELLINGS.get(row.module, {})
        ours = {"normalization"} if row.module in NORMS else set()
        yield from ((f"{row.module}.__init__", spelling.get(n, n)) for n in init.keys() - ours)
        yield from ((f"{row.module}.forward", spelling.get(n, n)) for n in call.keys() - OF_STAGES)
    kind, options = recipe_call(row.precision.recipe)
    yield from ((f"recipe.{kind}.__init__", name) for name in options)
    for path, name in (OF_USES[use] for use in OF_USES.keys() & row.names):
        yield path.format(module=row.module), name


OF_STAGES = {"gates", "labels", "label_smoothing"}
ROWS = {}
"""For each argument, the FP8 rows that give it and the function that takes it, simplest first."""
for _row in sorted(committed(), key=lambda row: (row.recipe != "current", len(str(row)))):
    for _path, _name in keywords(_row) if _row.precision.recipe else ():
        _kind = "ops" if _path.startswith("ops.") else _path.rpartition(".")[2]
        ROWS.setdefault(f"{_kind}({_name})", []).append((_row, _path, _name))


def owner_of(path):
    *owners, attribute = path.split(".")
    if owners[:1] == ["recipe"]:
        return getattr(import_module("transformer_engine.common.recipe"), owners[1]), attribute
    return attrgetter(".".join(owners))(te) if owners else te, attribute


def drop(patch, owner, attribute, name):
    function = getattr(owner, attribute)

    @wraps(function)
    def without_it(*args, **kwargs):
        if name in kwargs:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        return function(*args, **kwargs)

    signature = inspect.signature(function)
    kept = [parameter for parameter in signature.parameters.values() if parameter.name != name]
    without_it.__signature__ = signature.replace(parameters=kept)
    patch.setattr(owner, attribute, without_it)
    if name in getattr(owner, "__dataclass_fields__", {}):
        patch.delitem(owner.__dataclass_fields__, name)


def refuse(patch, owner, attribute, name):
    function, is_fp8_enabled, reset = getattr(owner, attribute), STATE.is_fp8_enabled, STATE.reset
    given = []

    @wraps(function)
    def noting_it(*args, **kwargs):
        given.extend(kwargs.keys() & {name})
        return function(*args, **kwargs)

    def refusing():
        if given and is_fp8_enabled():
            raise NotImplementedError(f"{name!r} is not supported with FP8")
        return is_fp8_enabled()

    patch.setattr(owner, attribute, noting_it)
    patch.setattr(STATE, "is_fp8_enabled", refusing)
    patch.setattr(STATE, "reset", lambda: (given.clear(), reset()))


@pytest.fixture(scope="module")
def excuses():
    with closing(Scripts("cpu", ["te_stand_in.plugin"])) as scripts:
        stack = Stack(VERSION, torch.__version__, "9.0", simulated=True)
        yield Excuses(known_issues.shipped(), stack, scripts)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("breakage", [drop, refuse])
@pytest.mark.parametrize("argument", sorted(ROWS))
def test_a_row_with_the_argument_is_red(excuses, argument, breakage):
    listed = Unsupported.of(unsupported.load(unsupported.SHIPPED), VERSION)

    def failure(row, path, name):
        with pytest.MonkeyPatch.context() as patch:
            breakage(patch, *owner_of(path), name)
            found = Search(TeTarget(torch.device("cpu")), 0, excuses, listed).examine(row).failure
        return found and name in found

    assert any(failure(*case) for case in ROWS[argument][:5])

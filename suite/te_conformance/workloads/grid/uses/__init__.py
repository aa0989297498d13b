"""The ways in which trainers build, call and update a module, with a class for each."""

from te_conformance.spec.grid import Row
from te_conformance.targets.base import Parts
from te_conformance.workloads.grid.use import Use
from te_conformance.workloads.grid.uses import batches, building, calling, parameters, steps

# The order of these modules, and of the classes in each, is behaviour. Earlier hooks run first, and
# later wrappers enclose earlier ones.
KINDS: list[type[Use]] = [
    kind
    for module in (building, parameters, batches, calling, steps)
    for kind in vars(module).values()
    if isinstance(kind, type) and "pattern" in vars(kind)
]


def kinds_of(row: Row) -> list[type[Use]]:
    return [kind for kind in KINDS if row.has(kind.pattern)]


def uses_of(target: Parts, row: Row) -> list[Use]:
    return [kind(target, row) for kind in kinds_of(row)]

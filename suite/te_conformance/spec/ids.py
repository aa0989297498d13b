"""How a parameter appears in the name of a check."""

import dataclasses

from te_conformance.spec.modules import ModuleSpec, label


def parameter_id(value: object) -> str | None:
    """Users' own dataclasses are left to pytest: their text may hold an address."""
    if isinstance(value, ModuleSpec):
        return label(value)
    ours = type(value).__module__.startswith("te_conformance.")
    return str(value) if ours and dataclasses.is_dataclass(value) else None

"""Fills in a check's template with one case of it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import NoReturn

import jinja2

from te_conformance.repro.sources import Quoter, pruned
from te_conformance.spec.models import SizedRow

TEMPLATES = Path(__file__).with_name("templates")
"""In its folder `checks`, each is named after its check."""

_IMPORTS = "# Imports of quoted code\n"
_IMPOSSIBLE = {
    "soak|memory_holds": "it needs minutes of load on this very card",
    "rank|shard|split_vocab|its_group": "it needs several ranks",
    "": "this check has no template for one",
}


class NoScript(Exception):
    """Says why a case cannot be put into a script."""


@dataclass(frozen=True)
class FailedCheck:
    check: str
    """Its name, without parameters."""
    parameters: Mapping[str, object]
    target: str = "te"
    seed: int = 1234
    failure: str = ""
    """Its message, or a known issue's symptom."""


def script(case: FailedCheck, about: Sequence[str]) -> str:
    """The lines of `about` become its opening comment."""
    if smallest := re.search(r"--row=(\S+)$", case.failure):  # Whichever check ran that row.
        case = replace(case, check="test_grid", parameters={"row": SizedRow.parse(smallest[1])})
    template, quote = f"checks/{case.check}.jinja", Quoter()
    if not (TEMPLATES / template).is_file():
        reasons = (why for names, why in _IMPOSSIBLE.items() if re.search(names, case.check))
        raise NoScript(next(reasons))
    values = {**case.parameters, "target": case.target, "seed": case.seed, "quote": quote}
    values["failure"] = case.failure
    code = _ENVIRONMENT.get_template(template).render(values)
    imports = sorted(quote.imports - set(code.splitlines()))
    code = pruned(code.replace(_IMPORTS, "".join(f"{line}\n" for line in imports)))
    lines = ["Exits 1 while this bug is there:", "", *"\n".join(about).splitlines()]
    # The first two lines are ours, because there Python obeys a comment that names an encoding.
    comment = (f"# {''.join(filter(str.isprintable, line))}".rstrip() for line in lines)
    return "\n".join(comment) + "\n" + re.sub(r"\n{4,}", "\n\n\n", code).rstrip() + "\n"


def literal(value: object) -> str:
    """As Python source. That of a torch dtype or a quoted dataclass is its `repr`."""
    match value:
        case jinja2.Undefined():
            return str(value)  # Raises.
        case float() if not math.isfinite(value):
            return f'float("{value}")'
    return repr(value)


def _keywords(arguments: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={literal(value)}" for name, value in arguments.items())


def _impossible(why: str) -> NoReturn:
    raise NoScript(why)


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.filters |= {"py": literal, "keywords": _keywords}
_ENVIRONMENT.globals |= {
    "impossible": _impossible,
    "suite": lambda module: import_module(f"te_conformance.{module}"),
}

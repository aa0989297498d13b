"""A row of the grid: one module, one recipe and some options and uses."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from te_conformance.spec.options import FACTORS, MODULES, NEVER_TOGETHER, OPTIONS, Option
from te_conformance.spec.patterns import matching
from te_conformance.spec.recipes import BF16, CURRENT, DELAYED, IN_BLOCKS, Precision

ROWS_FILE = Path(__file__).with_name("grid_rows.txt")

PRECISIONS = {
    p.recipe.scaling if p.recipe else "bf16": p for p in (BF16, DELAYED, CURRENT, *IN_BLOCKS)
}
FACTOR_OF = {option.name: factor for factor, options in FACTORS.items() for option in options}
_DTYPES = {"params_dtype:float16": "fp16", "params_dtype:float32": "fp32"}


@dataclass(frozen=True)
class Row:
    module: str
    recipe: str
    """One of `RECIPES`, or `bf16` for none."""
    options: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "-".join(filter(None, [self.module, self.recipe, "+".join(self.options)]))

    @staticmethod
    def parse(text: str) -> "Row":
        module, recipe, options = [*text.split("-", 2), "", ""][:3]
        row = Row(module, recipe, tuple(filter(None, options.split("+"))))
        if problem := row.problem():
            raise ValueError(f"{text!r} is not a row of the grid: {problem}")
        return row

    def problem(self) -> str | None:
        if self.module not in MODULES:
            return f"its module must be one of {', '.join(MODULES)}"
        if self.recipe not in PRECISIONS:
            return f"its recipe must be one of {', '.join(PRECISIONS)}"
        for name in self.options:
            if name not in OPTIONS:
                return f"there is no option {name!r}"
            if not self.admits(OPTIONS[name]):
                return f"{name} is not for this module and recipe"
        if len({FACTOR_OF.get(name, name) for name in self.options}) < len(self.options):
            return "two of its options exclude each other"
        words = {self.module, self.recipe, *self.names}

        def holds(pattern: str) -> bool:
            return words.isdisjoint(_matching(pattern.lstrip("!"))) == pattern.startswith("!")

        for reason, combinations in NEVER_TOGETHER.items():
            if any(all(map(holds, patterns)) for patterns in combinations):
                return reason
        return None

    def admits(self, option: Option) -> bool:
        return self.module in option.modules and self.recipe in option.recipes

    @cached_property
    def names(self) -> frozenset[str]:
        """Its options, and those that they imply."""
        taken = {FACTOR_OF.get(name) for name in self.options} - {None}
        implied = (OPTIONS[other] for name in self.options for other in OPTIONS[name].implies)
        free = (o.name for o in implied if self.admits(o) and FACTOR_OF.get(o.name) not in taken)
        return frozenset([*self.options, *free])

    @cached_property
    def chosen(self) -> list[Option]:
        return [option for name, option in OPTIONS.items() if name in self.names]

    def has(self, pattern: str) -> bool:
        """`pattern` is one or more globs, joined by `|`."""
        return not self.names.isdisjoint(_matching(pattern))

    def merged(self, part: str) -> dict[str, Any]:
        """The `init`, `call`, `switches` or `recipe` of all its options."""
        return {name: v for option in self.chosen for name, v in getattr(option, part).items()}

    @cached_property
    def precision(self) -> Precision:
        dtype: Any = next((_DTYPES[name] for name in self.options if name in _DTYPES), "bf16")
        recipe = PRECISIONS[self.recipe].recipe
        # Two runs would draw different random numbers.
        tuning: dict[str, Any] = {
            "stochastic_rounding": not (recipe and recipe.stochastic)
        } | self.merged("recipe")
        return Precision(dtype, recipe and replace(recipe, **tuning))

    @property
    def plain(self) -> "Row":
        """The row without the options that must not change the result."""
        delayed = self.recipe == "delayed"
        kept = (o for o in self.chosen if o.changes == "result" or (o.moves_scales and delayed))
        return replace(self, options=tuple(option.name for option in kept))

    def without(self, names: Collection[str]) -> "Row":
        """The row without these options, and without those that imply them."""
        gone = [n for n in self.options if n in names or set(OPTIONS[n].implies) & set(names)]
        return self.only(name for name in self.options if name not in gone)

    def only(self, names: Iterable[str]) -> "Row":
        kept = set(names)
        return replace(self, options=tuple(name for name in OPTIONS if name in kept))


@cache
def _matching(pattern: str) -> frozenset[str]:
    words = (*MODULES, *PRECISIONS, *OPTIONS)
    for glob in (glob for glob in pattern.split("|") if not matching(glob, words)):
        raise LookupError(f"{glob!r} matches no module, recipe or option of the grid")
    return frozenset(matching(pattern, words))


def committed() -> dict[Row, str]:
    """Each generated row, and the lowest level that runs it."""
    lines = (line.split() for line in ROWS_FILE.read_text().splitlines() if line[0] != "#")
    return {Row.parse(text): level for level, text in lines}

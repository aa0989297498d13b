"""What the checks make of a layer of a user's model."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from te_conformance.spec.grid import Row
from te_conformance.spec.modules import (
    GroupedLinear,
    LayerNormLinear,
    LayerNormMLP,
    Linear,
    Norm,
    TransformerLayer,
    label,
)
from te_conformance.spec.options import GEMMS, NORMS
from te_conformance.spec.recipes import Precision

LayerSpec = Norm | Linear | LayerNormLinear | LayerNormMLP | GroupedLinear
TIMED = "model_"
"""Starts the name of a layer's timing."""


@dataclass(frozen=True)
class Sized:
    """A module at a model's size."""

    spec: LayerSpec | TransformerLayer
    tokens: int
    precision: Precision
    name: str = field(default="", compare=False)
    """For messages. Equal layers are checked once, whatever they are called."""

    @property
    def shape(self) -> str:
        """All but the precision, so that only equal layers have equal ids and timing keys."""
        spec = self.spec
        if isinstance(spec, GroupedLinear):  # Its groups are equal, and may be hundreds.
            one = label(Linear(spec.width, spec.out, spec.bias))
            text = f"Grouped{one}_tokens={self.groups}x{spec.rows[0]}"
        else:
            text = f"{label(spec)}_tokens={self.tokens}"
        return text.replace("=", ":")  # pytest's -k takes no equals sign.

    @property
    def groups(self) -> int:
        return len(self.spec.rows) if isinstance(self.spec, GroupedLinear) else 1

    @property
    def matrices(self) -> list[tuple[int, ...]]:
        return [shape for shape in self.spec.parameters().values() if len(shape) == 2]

    @property
    def weights(self) -> int:
        return sum(rows * columns for rows, columns in self.matrices)

    @property
    def activations(self) -> int:
        """The elements of its input, and of each GEMM's output."""
        outputs = sum(rows for rows, _ in self.matrices) // self.groups
        return self.tokens * (self.spec.width + outputs)

    @property
    def gemms(self) -> list["Sized"]:
        """Each distinct matrix as a Linear, which gives cuBLAS the same problems."""
        tokens, bias = self.tokens // self.groups, getattr(self.spec, "bias", "off")
        return [
            Sized(Linear(width, out, bias), tokens, self.precision, self.name)  # type: ignore[arg-type]
            for out, width in dict.fromkeys(self.matrices)
        ]

    def __str__(self) -> str:
        return f"{self.shape}-{self.precision}"


class Size(NamedTuple):
    width: int
    out: int
    length: int
    """Half the tokens of a microbatch."""


@dataclass(frozen=True)
class SizedRow(Row):
    """A row of the grid at other sizes than the grid's own."""

    size: Size = field(kw_only=True)

    def __str__(self) -> str:
        width, out, length = self.size
        return f"{super().__str__()}/{width}x{out}x{2 * length}"

    @staticmethod
    def parse(text: str) -> Row:
        """Parses a row's id, with or without sizes."""
        bare, _, sizes = text.partition("/")
        row = Row.parse(bare)
        if not sizes:
            return row
        if not re.fullmatch(r"[1-9]\d{0,6}x[1-9]\d{0,6}x[1-9]\d{1,7}", sizes):
            raise ValueError(f"{sizes!r} is not like 4096x14336x8192: in, out and tokens")
        if row.module not in (*GEMMS, *NORMS):
            raise ValueError(f"only {', '.join([*GEMMS, *NORMS])} take sizes")
        width, out, tokens = map(int, sizes.split("x"))
        return SizedRow(row.module, row.recipe, row.options, size=Size(width, out, tokens // 2))


@dataclass(frozen=True)
class NamedRow:
    """A layer of a user's model, as a row of the grid."""

    row: SizedRow
    name: str = field(compare=False)

    def __str__(self) -> str:
        return str(self.row)

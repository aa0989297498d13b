"""One layer of a model file, and the specs and rows of the grid that check it."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from te_conformance import spec
from te_conformance.spec import RECIPES, Precision, Recipe
from te_conformance.spec.grid import Row
from te_conformance.spec.models import LayerSpec, Size, Sized, SizedRow
from te_conformance.spec.options import NORMS, OPTIONS
from te_conformance.store.fields import Count, Options, Text
from te_conformance.store.files import Strict

WIDEST, MOST_TOKENS, MOST_EXPERTS = 2**22, 2**30, 2**13

# What every dimension of a quantized GEMM is a multiple of, and the rows of each expert.
_USUAL_MULTIPLES = (16, 16)
_ACTIVATIONS = (
    *("gelu", "qgelu", "relu", "srelu", "silu"),
    *("glu", "geglu", "qgeglu", "reglu", "sreglu", "swiglu"),
)
# The options that a layer's spec and precision hold, with their values. Others go to the grid.
_OWN_OPTIONS: dict[str, Any] = {
    "bias": (True, False),
    "normalization": ("LayerNorm", "RMSNorm"),
    "zero_centered_gamma": (False, True),
    "fp8_format": ("HYBRID", "E4M3"),
    "margin": range(65),
    "amax_history_len": range(1, 2**16 + 1),
    "amax_compute_algo": ("max", "most_recent"),
}
Width = Annotated[Count, Field(le=WIDEST)]


class ModelLayer(Strict):
    name: Text
    module: Literal[
        "Linear", "LayerNormLinear", "LayerNormMLP", "GroupedLinear", "LayerNorm", "RMSNorm"
    ]
    in_features: Width
    out_features: Width
    """A LayerNormMLP's `ffn_hidden_size`. A norm's equals `in_features`."""
    experts: Annotated[Count, Field(le=MOST_EXPERTS)] = 1
    tokens: Annotated[Count, Field(le=MOST_TOKENS)]
    """Of one call, over all experts."""
    calls: Annotated[float, Field(gt=0, le=1e9)] = 1
    """In a step."""
    dtype: Literal["bf16", "fp16", "fp32"] = "bf16"
    recipe: str | None
    options: Options = Field(default_factory=dict)
    """Arguments of the module and the recipe that differ from TE's defaults, and uses."""

    @model_validator(mode="after")
    def _makes_sense(self) -> "ModelLayer":
        if self.recipe not in (None, *RECIPES):
            raise ValueError(f"unknown recipe {self.recipe!r}; choose null, {', '.join(RECIPES)}")
        if self.experts > 1 and self.module != "GroupedLinear":
            raise ValueError("only a GroupedLinear has experts")
        if self.module in NORMS and self.in_features != self.out_features:
            raise ValueError("a norm's out_features must equal its in_features")
        for name in self.options.keys() & _OWN_OPTIONS.keys():
            value, allowed = self.options[name], _OWN_OPTIONS[name]
            if type(value) is not type(allowed[0]) or value not in allowed:
                listed = f"{allowed[0]} {'or' if len(allowed) == 2 else 'to'} {allowed[-1]}"
                raise ValueError(f"the option {name} should be {listed}, not {value!r}")
        return self

    @property
    def precision(self) -> Precision:
        if self.recipe is None or self.module in NORMS:
            return Precision(self.dtype)
        given: Any = self.options.get
        format = given("fp8_format", "E4M3" if Recipe(self.recipe).blocks else "HYBRID")
        if self.recipe != "delayed":
            return Precision(self.dtype, Recipe(self.recipe, format))
        tuning = (
            given("margin", 0),
            given("amax_history_len", 1024),
            given("amax_compute_algo", "max"),
        )
        return Precision(self.dtype, Recipe("delayed", format, *tuning))

    def sized(self, most_tokens: int = MOST_TOKENS) -> Sized:
        """Experts share the tokens evenly, and are padded as `te.Fp8Padding` pads them."""
        tokens = min(self.tokens, most_tokens)
        rows = _padded(math.ceil(tokens / self.experts), self._multiples[1])
        tokens = rows * self.experts if self.module == "GroupedLinear" else tokens
        return Sized(self._spec(rows), tokens, self.precision, self.name)

    @property
    def flops(self) -> float:
        """The FLOPs of its GEMMs in a step, forward and backward."""
        return 6 * self.calls * self.tokens * self.sized().weights / self.experts

    @property
    def refusal(self) -> str | None:
        """Why its recipe refuses its shape, and the padding that would help."""
        sizes = {"in_features": self.in_features, "out_features": self.out_features}
        sizes |= {} if self.module == "GroupedLinear" else {"tokens": self.tokens}
        multiple = self._multiples[0]
        odd = [f"{n} {v} to {_padded(v, multiple)}" for n, v in sizes.items() if v % multiple]
        needs = f"{self.recipe} needs multiples of {multiple}"
        return f"{needs}: pad {' and '.join(odd)}" if odd else None

    @property
    def stops_the_job(self) -> bool:
        """TE takes tokens in multiples of 8 where no weight gradient sums over them."""
        untrained = self.options.keys() & {"no_grad", "inference_mode", "frozen:matrices"}
        if untrained and self._multiples == _USUAL_MULTIPLES and self.tokens % 16 == 8:
            return bool(self.model_copy(update={"tokens": 16}).refusal)
        return bool(self.refusal)

    @property
    def words(self) -> list[str]:
        """Its options as the grid and the known issues spell them."""
        words = [n if value is True else f"{n}:{value}" for n, value in self.options.items()]
        dtypes = {"fp16": ["params_dtype:float16"], "fp32": ["params_dtype:float32"]}
        return words + dtypes.get(self.dtype, [])

    def rows(self, switches: Iterable[str] = ()) -> list[Row]:
        """The rows of the grid that cover its options: one row, unless some options conflict."""
        bare = Row(self.module, self.recipe or "bf16")
        words = [w for w in (*self.words, *switches) if w in OPTIONS and bare.admits(OPTIONS[w])]
        rows = [bare]
        for word in (word for word in words if not _with(bare, word).problem()):
            index = next((i for i, r in enumerate(rows) if not _with(r, word).problem()), len(rows))
            rows[index : index + 1] = [_with([*rows, bare][index], word)]
        return rows

    def in_the_grid(self, most_tokens: int = MOST_TOKENS) -> Sized:
        """The grid has two experts."""
        sized = self.sized(most_tokens)
        if self.module != "GroupedLinear":
            return sized
        rows = sized.tokens // self.experts
        return self.model_copy(update={"experts": 2, "tokens": 2 * rows}).sized()

    def at_its_size(self, row: Row, most_tokens: int = MOST_TOKENS) -> SizedRow:
        """With its weight in one piece, because the grid's parts have the grid's sizes."""
        length = math.ceil(self.in_the_grid(most_tokens).tokens / 2)
        options = row.without(["parameters_split"]).options
        size = Size(self.in_features, self.out_features, length)
        return SizedRow(row.module, row.recipe, options, size=size)

    @property
    def unchecked(self) -> list[str]:
        """Its options that neither its spec nor a row has."""
        in_rows = {name for row in self.rows() for name in row.names}
        own = {*_OWN_OPTIONS, *["activation"] * (self.options.get("activation") in _ACTIVATIONS)}
        return [w for w in self.words if w not in in_rows and w.partition(":")[0] not in own]

    @property
    def _multiples(self) -> tuple[int, int]:
        recipe = self.precision.recipe
        if recipe is None:
            return 1, 1
        return recipe.blocks.multiples if recipe.blocks else _USUAL_MULTIPLES

    def _spec(self, rows: int) -> LayerSpec:
        given: Any = self.options.get
        sizes, centred = (self.in_features, self.out_features), given("zero_centered_gamma", False)
        bias: Any = "on" if given("bias", True) else "off"
        norm = given("normalization", "LayerNorm")
        match self.module:
            case "Linear":
                return spec.Linear(*sizes, bias)
            case "GroupedLinear":
                return spec.GroupedLinear(*sizes, (rows,) * self.experts, bias)
            case "LayerNormLinear":
                return spec.LayerNormLinear(*sizes, bias, norm, centred)
            case "LayerNormMLP":
                activation = given("activation", "gelu")
                if activation not in _ACTIVATIONS:  # One of the same shapes stands in.
                    activation = "swiglu" if str(activation).endswith("glu") else "gelu"
                return spec.LayerNormMLP(*sizes, bias, norm, centred, activation)
        return spec.Norm(self.in_features, self.module, centred)


def merged(layers: Iterable[ModelLayer]) -> list[ModelLayer]:
    """Layers that differ only in name become one."""
    groups: dict[str, list[ModelLayer]] = {}
    for layer in layers:
        groups.setdefault(layer.model_dump_json(exclude={"name", "calls"}), []).append(layer)
    return [
        same[0].model_copy(
            update={
                "name": "+".join(dict.fromkeys(layer.name for layer in same)),
                "calls": sum(layer.calls for layer in same),
            }
        )
        for same in groups.values()
    ]


def _padded(size: int, multiple: int) -> int:
    return size + -size % multiple


def _with(row: Row, word: str) -> Row:
    return row.only([*row.options, word])

"""The model file: the distinct layers that one rank of a training job runs."""

from typing import Annotated, Literal

from pydantic import Field

from te_conformance.spec.grid import Row
from te_conformance.store.fields import Count, Options, Release, Text
from te_conformance.store.files import Strict
from te_conformance.store.layers import ModelLayer

FORMAT: Literal["te-conformance model"] = "te-conformance model"
MOST_LAYERS = 1000


class Call(Strict):
    """A call of a TE module that `--model` does not check."""

    module: Text
    inputs: list[Text]
    """The dtype and shape of each."""
    recipe: Text | None = None
    options: Options = Field(default_factory=dict)


class Use(Strict):
    """What a job does with a module or a function, in the words of `known_issues/words.py`."""

    of: Text
    recipe: Text = "bf16"
    words: list[Text] = Field(default_factory=list)


class Observed(Strict):
    """What `capture` saw of the whole step. Known issues are judged by it."""

    te: Release | None = None
    torch: Release | None = None
    capability: Release | None = None
    cublas: Release | None = None
    whole: bool = True
    """False if some calls could not be seen."""
    uses: list[Use]


class Model(Strict):
    format: Literal["te-conformance model"]
    version: Literal[1, 2]
    name: Text
    layers: Annotated[list[ModelLayer], Field(max_length=MOST_LAYERS)]
    other_calls: list[Call] = Field(default_factory=list)
    switches: dict[Text, str] = Field(default_factory=dict)
    """The job's `NVTE_*` variables."""
    observed: Observed | None = None
    parameters: Count | None = None
    """Of the whole model, if a config gave it."""
    assumed: list[Text] = Field(default_factory=list)
    not_covered: list[Text] = Field(default_factory=list)

    @property
    def flops(self) -> float:
        return sum(layer.flops for layer in self.layers)

    def rows_of(self, layer: ModelLayer) -> list[Row]:
        return layer.rows(f"{name}:{value}" for name, value in self.switches.items())
